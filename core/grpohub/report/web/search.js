// Searching episodes for text, and marking what was found.

const MAX_MARKS_IN_A_TEXT = 200;

// An episode has to hold every word, in any case and order. Words in quotes are one phrase.
class Search {
  constructor(query) {
    // Phones type curly quotes.
    const straight = query.replace(/[“”]/g, '"');
    const found = [...straight.matchAll(/"([^"]+)"|\S+/g)];
    // A quote at the start of a word opens a phrase that is still being typed.
    const terms = found.map(([word, phrase]) => (phrase ?? word.replace(/^"/, "")).trim());
    const sources = terms.filter(Boolean).map(Search.patternSource);
    this.patterns = sources.map((source) => new RegExp(source, "i"));
    this.anyTerm = new RegExp(sources.join("|"), "gi");
  }

  // Every character stands for itself, but a space stands for any white space.
  static patternSource(term) {
    return term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
  }

  get isEmpty() {
    return this.patterns.length === 0;
  }

  findsAllIn(texts) {
    return this.patterns.every((pattern) => texts.some((text) => pattern.test(text)));
  }

  findsAnyIn(texts) {
    return this.patterns.some((pattern) => texts.some((text) => pattern.test(text)));
  }

  // The text as a list of strings and <mark> elements.
  marked(text) {
    if (this.isEmpty) return [text];
    const pieces = [];
    let end = 0;
    for (const match of text.matchAll(this.anyTerm)) {
      if (pieces.length >= 2 * MAX_MARKS_IN_A_TEXT) break;
      pieces.push(text.slice(end, match.index), make("mark", "", match[0]));
      end = match.index + match[0].length;
    }
    return [...pieces, text.slice(end)];
  }
}
