//! Messages from files that people write: JSON, YAML or TOML.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Invalid;

const MAX_FILE_BYTES: u64 = 1 << 30;

/// Reads one message, in the format that the file's extension names; JSON if it names none.
pub fn read<M: prost::Name + Default>(path: &Path) -> Result<M, Invalid> {
    let text = read_text(path)?;
    let extension = path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let value = match extension.as_deref() {
        Some("toml") => toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            format!("{} at line {line}", error.message())
        }),
        Some("yaml" | "yml") => serde_norway::from_str(&text).map_err(|error| error.to_string()),
        _ => serde_json::from_str(&text).map_err(|error| format!("not valid JSON: {error}")),
    };
    value.and_then(from_value).map_err(|problem| Invalid(format!("{}: {problem}", path.display())))
}

/// As the API's JSON, but `stopping_words` may be the plain list, or the one word, that people write.
pub fn from_value<M: prost::Name + Default>(mut value: Value) -> Result<M, String> {
    if let Some(words) = value.pointer_mut("/generation_params/stopping_words") {
        *words = match words.take() {
            list @ Value::Array(_) => json!({"words": list}),
            word @ Value::String(_) => json!({"words": [word]}),
            other => other,
        };
    }
    gauntlet_proto::json::from_value(&value)
}

/// Whether two names differ only in case and spacing.
pub fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name| str::bytes(name).filter(|byte| !b"_- ".contains(byte)).map(|byte| byte.to_ascii_lowercase());
    letters(a).eq(letters(b))
}

/// Where a row is in its file.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub(crate) line: usize,
    /// In a JSON array.
    pub(crate) item: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}", self.line)?;
        self.item.map_or(Ok(()), |item| write!(f, ", item {item}"))
    }
}

/// Whether a file of rows holds JSON and not a table: by its extension, or else by how it begins.
pub fn holds_json(path: &Path, text: &str) -> bool {
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("csv" | "tsv") => false,
        Some("json" | "jsonl" | "ndjson") => true,
        _ => text.trim_start().starts_with(['{', '[']),
    }
}

/// Most files have one object on each line, and those are parsed on all cores. Returns the text from the first line that is not such.
fn take_plain_lines<'a, Row: Deserialize<'a> + Send>(
    mut text: &'a str,
    mut take: impl FnMut(&str, Row) -> Result<(), String>,
) -> Result<&'a str, String> {
    const LINES_AT_ONCE: usize = 4096;
    let (mut lines, mut rows) = (text.split_inclusive('\n'), Vec::new());
    while !text.is_empty() {
        let batch = Vec::from_iter(lines.by_ref().take(LINES_AT_ONCE));
        let parse = |line: &&'a str| line.starts_with('{').then(|| serde_json::from_str(line).ok()).flatten();
        batch.par_iter().map(parse).collect_into_vec(&mut rows);
        for (line, row) in batch.into_iter().zip(rows.drain(..)) {
            let Some(row) = row else { return Ok(text) };
            take(line, row)?;
            text = &text[line.len()..];
        }
    }
    Ok(text)
}

/// Gives `take` each row of JSON Lines or of a JSON array, with its place in the text, until it returns an error.
pub fn each_json_row<'a, Row: Deserialize<'a> + Send>(
    text: &'a str,
    mut take: impl FnMut(Place, Result<Row, String>) -> Result<(), String>,
) -> Result<(), String> {
    let (mut line, mut counted) = (1, 0);
    let mut line_of = |part: &str| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        line += memchr::memchr_iter(b'\n', &text.as_bytes()[std::mem::replace(&mut counted, start)..start]).count();
        line
    };
    let parse = |raw: &'a RawValue| {
        serde_json::from_str(raw.get()).map_err(|error| {
            if error.is_data() { "expected an object".into() } else { format!("not valid JSON: {error}") }
        })
    };
    let mut rest =
        take_plain_lines(text, |line, row| take(Place { line: line_of(line), item: None }, Ok(row)))?.trim_start();
    while !rest.is_empty() {
        let (line, mut rows) = (line_of(rest), serde_json::Deserializer::from_str(rest).into_iter());
        // A good row of JSON Lines is read in one pass. Anything else is first measured, to find where it ends.
        if !rest.starts_with('[')
            && let Some(Ok(row)) = rows.next()
        {
            take(Place { line, item: None }, Ok(row))?;
            rest = rest[rows.byte_offset()..].trim_start();
            continue;
        }
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
        match values.next() {
            Some(Ok(array)) if rest.starts_with('[') => {
                let items: Vec<&RawValue> = serde_json::from_str(array.get()).map_err(|error| error.to_string())?;
                for (item, number) in items.into_iter().zip(1..) {
                    take(Place { line: line_of(item.get()), item: Some(number) }, parse(item))?;
                }
            }
            Some(Ok(row)) => take(Place { line, item: None }, parse(row))?,
            Some(Err(error)) => {
                let said = error.to_string();
                let (cause, at) = (said.split(" at line ").next().unwrap_or_default(), line + error.line() - 1);
                let problem = format!("not valid JSON: {cause} at line {at} column {}", error.column());
                // Only in JSON Lines is it known where the next row begins.
                if rest.starts_with('[') {
                    return Err(problem);
                }
                take(Place { line, item: None }, Err(problem))?;
                rest = rest[rest.find('\n').unwrap_or(rest.len())..].trim_start();
                continue;
            }
            None => break,
        }
        rest = rest[values.byte_offset()..].trim_start();
    }
    Ok(())
}

pub fn read_text(path: &Path) -> Result<String, Invalid> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match read {
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(Invalid(format!("{}: {error}: save it as UTF-8 text, uncompressed", path.display())))
        }
        Err(error) => Err(Invalid(format!("{}: {error}", path.display()))),
        Ok(size) if size as u64 > MAX_FILE_BYTES => Err(Invalid(format!("{}: larger than 1 GiB", path.display()))),
        Ok(_) => {
            text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
            Ok(text)
        }
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::SubmissionSpec;

    use super::*;

    fn read_as(name: &str, text: &str) -> Result<SubmissionSpec, Invalid> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
        read(&folder.path().join(name))
    }

    #[test]
    fn every_format_gives_the_same_submission() {
        let json = read_as("a.json", "\u{feff}{\"generation_params\": {\"top_k\": 0, \"stopping_words\": [\"\\n\"]}}")
            .unwrap();
        assert_eq!(json.generation_params.as_ref().unwrap().stopping_words.as_ref().unwrap().words, ["\n"]);
        assert_eq!(
            read_as("a.TOML", "[generation_params]\r\ntop_k = 0\r\nstopping_words = [\"\\n\"]\r\n").unwrap(),
            json
        );
        assert_eq!(read_as("a.yml", "generation_params:\n  top_k: 0\n  stopping_words: \"\\n\"\n").unwrap(), json);
    }

    #[test]
    fn a_misspelt_field_is_named() {
        let Invalid(message) = read_as("a.toml", "[generation_params]\ntemprature = 1").unwrap_err();
        assert!(message.contains("a.toml: generation_params.temprature: unknown field"), "{message}");
    }
}
