//! Formats results for the terminal and for report files.

pub mod access;
pub mod battle;
pub mod bench;
pub mod campaign;
pub mod judge;
pub mod leaderboard;
mod markdown;
pub mod model_card;
pub mod names;
pub mod progress;
pub mod quantization;
pub mod ratings;
pub mod safety;
pub mod selftest;
pub mod sheet;
pub mod signals;
pub mod stress;
pub mod submission;
pub mod training;
pub mod units;
pub mod verdict;

use std::io::{ErrorKind, Write};

use comfy_table::{CellAlignment, Table, presets};
use gauntlet_proto::v1::{Failure, Fault};
use gauntlet_spine::process::printable;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(self, json: impl FnOnce() -> Value, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let result = if self.json { json().to_string() } else { printable(&text()) };
        match writeln!(std::io::stdout(), "{result}") {
            // The reader, such as `head`, closed the pipe early. That is not an error.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}

pub fn failure(id: &str, failure: &Failure) -> String {
    let blame = if failure.fault() == Fault::Platform { " (not the model's fault)" } else { "" };
    format!("{id} failed at {}{blame}: {}", failure.stage(), failure.cause)
}

/// A column whose title begins with `>` is aligned to the right.
fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table_of(&titles, rows.into_iter().map(Vec::from))
}

fn table_of(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(titles.iter().map(|title| title.trim_start_matches('>')))
        .add_rows(rows);
    for (column, title) in table.column_iter_mut().zip(titles) {
        column.set_padding((0, 2));
        if title.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}
