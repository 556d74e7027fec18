//! A table, as spreadsheets save one: with any separator, and perhaps a title above its header.

use csv::{Reader, ReaderBuilder, StringRecord};

use crate::rows::Place;

/// The first is in no text, so a table of one column needs no quotes around its commas.
const SEPARATORS: [u8; 5] = [0x1f, b',', b';', b'\t', b'|'];
const MAX_ROWS_ABOVE_HEADER: usize = 20;

pub struct Table<'a> {
    pub header: StringRecord,
    text: &'a str,
    reader: Reader<&'a [u8]>,
}

impl<'a> Table<'a> {
    pub fn find(text: &'a str, is_header: impl Fn(&StringRecord) -> bool) -> Option<Self> {
        let found = SEPARATORS.into_iter().filter_map(|separator| Self::after_header(text, separator, &is_header));
        // A title may read like a header of one column, so the widest wins.
        found.min_by_key(|table| std::cmp::Reverse(width(&table.header)))
    }

    fn after_header(text: &'a str, separator: u8, is_header: &impl Fn(&StringRecord) -> bool) -> Option<Self> {
        let open =
            || ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let top: Vec<_> = open().into_records().take(MAX_ROWS_ABOVE_HEADER).map_while(Result::ok).collect();
        let first = top.iter().position(is_header)?;
        // A title such as "Prompts" is followed by the real header, with nothing but empty rows between.
        let next = (first + 1..top.len()).find(|&index| width(&top[index]) > 0);
        let is_real = |&index: &usize| width(&top[index]) > width(&top[first]) && is_header(&top[index]);
        let (index, mut reader) = (next.filter(is_real).unwrap_or(first), open());
        let header = reader.records().nth(index)?.ok()?;
        Some(Self { header, text, reader })
    }

    /// Gives `take` each row that is not empty and does not repeat the header, until it returns an error.
    pub fn each(
        self,
        mut take: impl FnMut(Place, Result<&StringRecord, String>) -> Result<(), String>,
    ) -> Result<(), String> {
        let Self { header, text, mut reader } = self;
        let (mut record, columns) = (StringRecord::new(), width(&header));
        loop {
            let (after_last, last_line) = (reader.position().byte() as usize, reader.position().line() as usize);
            if !reader.read_record(&mut record).map_err(|error| error.to_string())? {
                return Ok(());
            }
            let written = &text[after_last..reader.position().byte() as usize];
            let gap = written.bytes().take_while(|byte| matches!(byte, b'\r' | b'\n'));
            let line = last_line + gap.filter(|&byte| byte == b'\n').count();
            let cells = width(&record);
            let row = if memchr::memchr(b'\n', record.as_slice().as_bytes()).is_some()
                && written.matches('"').count() % 2 == 1
            {
                Err("a quote is never closed".into())
            } else if cells > columns {
                Err("it has more fields than the header: put text that holds the separator in quotes".into())
            } else {
                Ok(&record)
            };
            if cells > 0 && (record.as_slice() != header.as_slice() || record != header) {
                take(Place { line, item: None }, row)?;
            }
        }
    }
}

/// Its fields, without the empty ones at the end.
fn width(record: &StringRecord) -> usize {
    record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}
