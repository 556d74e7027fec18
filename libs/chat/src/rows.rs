//! The rows of a file that holds JSON Lines or one JSON array, each with its place for an error to name.

use std::fmt;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;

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
