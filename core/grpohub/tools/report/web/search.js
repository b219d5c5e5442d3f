// Searching episodes for text, and marking what was found.

const MAX_MARKS_IN_A_TEXT = 200;
const LONG_TEXT = 500;
// Most tasks have an id such as train-7, so "rain" would find every episode.
const NOT_INSIDE_A_WORD = "(?!(?<=[a-z])[a-z])";

// An episode has to hold every word, in any case and order. Words in quotes are one phrase.
class Search {
  constructor(query) {
    // Phones type curly quotes.
    const straight = query.replace(/[“”]/g, '"');
    const found = [...straight.matchAll(/"([^"]+)"|\S+/g)];
    // A quote at the start of a word opens a phrase that is still being typed.
    const words = found.map(([word, phrase]) => (phrase ?? word.replace(/^"/, "")).trim());
    const sources = words.filter(Boolean).map(Search.patternSource);
    this.terms = sources.map((source) => Search.finder(new RegExp(source, "i")));
    this.anyTerm = new RegExp(sources.join("|"), "gi");
    const inId = sources.map((source) => NOT_INSIDE_A_WORD + source);
    this.idTerms = inId.map((source) => new RegExp(source, "i"));
    this.anyIdTerm = new RegExp(inId.join("|"), "gi");
  }

  // Every character stands for itself, but a space stands for any white space.
  static patternSource(term) {
    return term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
  }

  // Thousands of episodes can share one long prompt, which is searched only once.
  static finder(pattern) {
    const answers = new Map();
    return (text) => {
      if (text.length < LONG_TEXT) return pattern.test(text);
      if (!answers.has(text)) answers.set(text, pattern.test(text));
      return answers.get(text);
    };
  }

  get isEmpty() {
    return this.terms.length === 0;
  }

  findsAllIn(texts, taskId) {
    return this.terms.every((isIn, index) => this.idTerms[index].test(taskId) || texts.some(isIn));
  }

  findsAnyIn(texts) {
    return this.terms.some((isIn) => texts.some(isIn));
  }

  // The text as a list of strings and <mark> elements.
  marked(text, pattern = this.anyTerm) {
    if (this.isEmpty) return [text];
    const pieces = [];
    let end = 0;
    for (const match of text.matchAll(pattern)) {
      if (pieces.length >= 2 * MAX_MARKS_IN_A_TEXT) break;
      pieces.push(text.slice(end, match.index), make("mark", "", match[0]));
      end = match.index + match[0].length;
    }
    return [...pieces, text.slice(end)];
  }

  markedId(taskId) {
    return this.marked(taskId, this.anyIdTerm);
  }
}
