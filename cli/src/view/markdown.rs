//! Keeps users' and models' text from being read as Markdown.

/// Escapes text as one line of Markdown. An underscore inside a word is never markup, so it is left alone.
pub fn literal(text: &str) -> String {
    let letters = Vec::from_iter(text.chars());
    let is_in_a_word =
        |at: usize| at > 0 && [at - 1, at + 1].iter().all(|&it| letters.get(it).is_some_and(|it| it.is_alphanumeric()));
    let escaped = letters.iter().enumerate().map(|(at, &letter)| match letter {
        '\n' | '\r' => " ".into(),
        '_' if is_in_a_word(at) => letter.into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '&' | '~' | '$' | '@' => format!("\\{letter}"),
        _ => letter.to_string(),
    });
    escaped.collect()
}

/// Wraps text in a Markdown code fence longer than any run of backticks in it.
pub fn fenced(text: &str) -> String {
    let fence = "`".repeat(text.split(|letter| letter != '`').map(str::len).fold(2, usize::max) + 1);
    format!("{fence}text\n{text}\n{fence}")
}
