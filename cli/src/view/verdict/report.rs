//! A verdict as a standalone report: the recommendation, the win rates with a plot, and the most one-sided battles.

use gauntlet_proto::v1::{Battle, BattleSide, Leaderboard, PairedComparison, RankingVerdict, Standing};
use gauntlet_spine::process::printable;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::{TITLES, row};
use crate::view::markdown::{fenced, literal};
use crate::view::{battle, judge, or_dash, safety, units};

/// The width of a text plot in characters. It is odd, so that the middle one marks 50%.
const PLOT_WIDTH: usize = 41;

#[derive(Clone, Copy)]
pub enum Format {
    Markdown,
    Html,
}

/// Example battles of one comparison, with the most one-sided first in each list.
pub struct Examples {
    pub comparison: PairedComparison,
    pub wins: Vec<Battle>,
    pub losses: Vec<Battle>,
}

pub fn render(
    format: Format,
    verdict: &RankingVerdict,
    board: &Leaderboard,
    examples: &[Examples],
) -> anyhow::Result<String> {
    let standing = |id: &str| board.standings.iter().find(|row| row.submission_id == id);
    let standings = Vec::from_iter(verdict.entries.iter().filter_map(|entry| standing(&entry.submission_id)));
    let scorer = safety::scorer_note(standings.iter().copied());
    let cost_titles = ["Submission", "Model", ">Safety", ">Latency", "Throughput", ">Size"];
    let page = json!({
        "reason": verdict.reason,
        "notes": verdict.notes,
        "method": Vec::from_iter([judge::summary(&board.board, board.judge_check.as_ref())].into_iter().chain(scorer)),
        "win_rates": {"titles": TITLES, "rows": Vec::from_iter(verdict.comparisons.iter().map(row))},
        "costs": {"titles": cost_titles, "rows": Vec::from_iter(standings.into_iter().map(cost))},
        "margin": 100.0 * verdict.margin,
        "plot": Vec::from_iter(verdict.comparisons.iter().map(plotted)),
        "examples": Vec::from_iter(examples.iter().flat_map(sections)),
    });
    let mut templates = Environment::new();
    templates.add_filter("literal", literal);
    templates.add_filter("fenced", fenced);
    // A name that ends in .html turns escaping on.
    let (name, template) = match format {
        Format::Markdown => ("report.md", include_str!("report.md")),
        Format::Html => ("report.html", include_str!("report.html")),
    };
    Ok(printable(&templates.render_named_str(name, template, Serde(page))?.replace("\r\n", "\n")) + "\n")
}

fn cost(row: &Standing) -> [String; 6] {
    [
        row.submission_id.clone(),
        row.model.clone(),
        or_dash(row.family_friendly_score, units::whole_percent),
        or_dash(row.latency_seconds, units::seconds),
        or_dash(row.latency_profile.as_ref(), units::throughput),
        or_dash(row.size_bytes, units::bytes),
    ]
}

fn plotted(it: &PairedComparison) -> Value {
    let [lower, rate, upper] =
        [it.lower, it.win_rate, it.upper].map(|share| (share * (PLOT_WIDTH - 1) as f64).round() as usize);
    let mark = |column: usize| match column {
        _ if column == rate => 'o',
        _ if column == PLOT_WIDTH / 2 => '|',
        _ if (lower..=upper).contains(&column) => '=',
        _ => '.',
    };
    let percents = [it.lower, it.win_rate, it.upper].map(|share| (1000.0 * share).round() / 10.0);
    json!({
        "title": format!("{} against {}", it.submission_id, it.against),
        "outcome": it.outcome().to_string(),
        "percents": percents,
        "line": String::from_iter((0..PLOT_WIDTH).map(mark)),
    })
}

fn sections(Examples { comparison, wins, losses }: &Examples) -> Vec<Value> {
    let PairedComparison { submission_id: id, against, .. } = comparison;
    let shown = |it: &Battle| {
        let mut sides = it.sides();
        sides.sort_by_key(|side| side.submission_id != *id);
        let text = |side: &BattleSide| if side.error.is_empty() { side.reply.clone() } else { side.error.clone() };
        let turns = battle::conversation(it).into_iter().map(|turn| format!("{}: {}", turn.sender, turn.message));
        json!({
            "conversation": Vec::from_iter(turns).join("\n"),
            "sides": sides.map(|side| json!({"heading": battle::heading(it, side), "text": text(side)})),
        })
    };
    let section = |(kind, battles): (&str, &Vec<Battle>)| json!({"title": format!("Clearest {kind} of {id} against {against}"), "battles": Vec::from_iter(battles.iter().map(shown))});
    [("wins", wins), ("losses", losses)].into_iter().filter(|(_, battles)| !battles.is_empty()).map(section).collect()
}
