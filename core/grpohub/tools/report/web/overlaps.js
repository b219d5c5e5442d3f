// Line styles that keep a curve in sight where another one runs on top of it.

// Points count as one if they are this share of the chart's height apart, which is about a pixel.
const SAME_POINT = 0.005;
// Curves that only cross or touch keep their plain lines.
const MIN_HIDDEN_SHARE = 0.2;
const STRIPE_PIXELS = 6;
const MARKER_PIXELS = [6, 10, 14, 18];

// For each curve, its `dash` and its markers' `sizes`. Equal curves take turns in stripes, and
// equal markers make rings. A later curve is drawn over an earlier one.
function overlapStyles(curves) {
  const values = curves.flatMap((curve) => curve.y);
  const tolerance = SAME_POINT * (Math.max(...values) - Math.min(...values));
  const byStep = curves.map(({ x, y }) => new Map(x.map((step, index) => [step, y[index]])));
  const coveredPoints = (lower, upper) => {
    const { x, y } = curves[lower];
    return x.map((step, index) => Math.abs(byStep[upper].get(step) - y[index]) <= tolerance);
  };
  const hides = (upper, lower) => {
    const isCovered = coveredPoints(lower, upper);
    const segments = isCovered.filter((is, index) => is && isCovered[index + 1]).length;
    const points = Math.min(isCovered.length, curves[upper].x.length);
    return segments > 0 && segments >= MIN_HIDDEN_SHARE * (points - 1);
  };
  const numbers = [...curves.keys()];
  return curves.map((curve, own) => {
    const later = numbers.slice(own + 1);
    const below = numbers.slice(0, own).filter((lower) => hides(own, lower)).length;
    const above = later.filter((upper) => hides(upper, own)).length;
    const dash = below ? `${STRIPE_PIXELS * (above + 1)}px,${STRIPE_PIXELS * below}px` : null;
    const covers = later.map((upper) => coveredPoints(own, upper));
    const sizes = curve.x.map((_, index) => {
      const markersAbove = covers.filter((isCovered) => isCovered[index]).length;
      return MARKER_PIXELS[markersAbove] ?? MARKER_PIXELS.at(-1);
    });
    return { dash, sizes };
  });
}
