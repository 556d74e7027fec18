//! A table of prompts, as spreadsheets save one.

use csv::{Reader, ReaderBuilder, StringRecord};
use gauntlet_chat::files::is_same_name;
use serde_json::Value;

use super::file::PROMPT;

/// The first is in no text, so a table of one column needs no quotes around its commas.
const SEPARATORS: [u8; 5] = [0x1f, b',', b';', b'\t', b'|'];
const MAX_ROWS_ABOVE_HEADER: usize = 20;

/// Gives `take` each row as an object, with its place in the file.
pub fn each(text: &str, mut take: impl FnMut(&str, Result<Value, String>) -> Result<(), String>) -> Result<(), String> {
    let found = SEPARATORS.into_iter().filter_map(|separator| after_header(text, separator));
    // A title may read like a header of one column, so the widest wins.
    let (header, mut reader) = found
        .min_by_key(|(header, _)| std::cmp::Reverse(width(header)))
        .ok_or("no header names a column prompt, and it is not JSON: put a line with `prompt` above the prompts")?;
    let (mut record, mut line, mut counted) = (StringRecord::new(), 1, 0);
    loop {
        let after_last = reader.position().byte() as usize;
        if !reader.read_record(&mut record).map_err(|error| error.to_string())? {
            return Ok(());
        }
        let written = text[after_last..reader.position().byte() as usize].trim_start_matches(['\r', '\n']);
        let start = reader.position().byte() as usize - written.len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let row = if written.matches('"').count() % 2 == 1 && record.iter().any(|cell| cell.contains('\n')) {
            Err("a quote is never closed".into())
        } else if width(&record) > width(&header) {
            Err("it has more fields than the header: put text that holds the separator in quotes".into())
        } else {
            let is_given = |&(name, cell): &(&str, &str)| !cell.trim().is_empty() || names_prompts(name);
            let cells = header.iter().zip(&record).filter(is_given);
            Ok(cells.map(|(name, cell)| (name.trim(), cell.trim().replace("\r\n", "\n"))).collect())
        };
        if width(&record) > 0 && record != header {
            take(&format!("line {line}"), row)?;
        }
    }
}

fn names_prompts(cell: &str) -> bool {
    PROMPT.iter().any(|name| is_same_name(cell.trim(), name))
}

/// Its fields, without the empty ones at the end.
fn width(record: &StringRecord) -> usize {
    record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

fn after_header(text: &str, separator: u8) -> Option<(StringRecord, Reader<&[u8]>)> {
    let open =
        || ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let top: Vec<_> = open().into_records().take(MAX_ROWS_ABOVE_HEADER).map_while(Result::ok).collect();
    let first = top.iter().position(|record| record.iter().any(names_prompts))?;
    // A title such as "Prompts" is followed by the real header, with nothing but empty rows between.
    let next = (first + 1..top.len()).find(|&index| width(&top[index]) > 0);
    let is_real = |&index: &usize| width(&top[index]) > width(&top[first]) && top[index].iter().any(names_prompts);
    let (index, mut reader) = (next.filter(is_real).unwrap_or(first), open());
    let header = reader.records().nth(index)?.ok()?;
    Some((header, reader))
}
