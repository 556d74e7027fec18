//! Shows the ratings of `gauntlet rate`, and holds the formatting that it shares with the leaderboard.

use std::collections::HashMap;
use std::path::Path;

use gauntlet_stats::style::Control;
use gauntlet_stats::{Poll, Rating, Ratings, SETTLED_BATTLES, Votes};
use serde_json::{Value, json};

use super::{Output, or_dash, sheet, table_of, units};

pub const NOT_COMPARABLE: &str = "Ratings in different groups are not comparable: no battle connects them.";

pub fn provisional_note() -> String {
    format!(
        "~ is provisional: it has under {SETTLED_BATTLES} battles, counting a voter's as one, or all of them ended alike."
    )
}

pub fn style_note<'a>(points: impl Iterator<Item = (&'a str, f64)>) -> Option<String> {
    let each: Vec<_> = points.map(|(feature, points)| format!("{} {points:+.0}", feature.replace('_', " "))).collect();
    (!each.is_empty()).then(|| format!("Taken out, in points for twice as much as the rival: {}.", each.join(", ")))
}

/// A table of each row's win rate against each column. `rates` is keyed by the row's name and the column's.
pub fn matrix(names: &[&str], rates: &HashMap<(&str, &str), f64>) -> String {
    let numbers: Vec<_> = (1..=names.len()).map(|number| format!(">{number}")).collect();
    let titles: Vec<_> = [">", "Win rate, %"].into_iter().chain(numbers.iter().map(String::as_str)).collect();
    let row = |(&name, number): (&&str, usize)| {
        let cells =
            names.iter().map(|&other| or_dash(rates.get(&(name, other)), |rate| format!("{:.0}", rate * 100.0)));
        [number.to_string(), name.to_owned()].into_iter().chain(cells).collect()
    };
    table_of(&titles, names.iter().zip(1..).map(row))
}

pub struct Report {
    votes: usize,
    /// Sorted by group, and then best first.
    rows: Vec<(String, Rating)>,
    style_points: Vec<(&'static str, f64)>,
    /// A model, its opponent, their battles and the model's win rate.
    meetings: Option<Vec<(String, String, u32, f64)>>,
}

impl Report {
    pub fn new(votes: &Votes, ratings: &Ratings, control: Control, with_matrix: bool) -> Self {
        let names = votes.names();
        let mut rows: Vec<_> =
            names.iter().zip(&ratings.entries).filter_map(|(name, it)| Some((name.clone(), (*it)?))).collect();
        rows.sort_by(|(_, a), (_, b)| a.group.cmp(&b.group).then(b.rating.total_cmp(&a.rating)));
        let meetings = with_matrix.then(|| {
            let poll = Poll::of_votes(names.len(), votes.all.iter().copied(), Control::None);
            let both_ways = poll.meetings().into_iter().flat_map(|played| [played, played.mirrored()]);
            both_ways
                .map(|it| {
                    (names[it.left].clone(), names[it.right].clone(), it.record.battles(), it.evidence.win_rate())
                })
                .collect()
        });
        let style_points = control.features().iter().copied().zip(ratings.style_points).collect();
        Self { votes: votes.all.len(), rows, style_points, meetings }
    }

    pub fn print(&self, export: Option<&Path>, out: Output) -> anyhow::Result<()> {
        let rows: Vec<_> = self.rows.iter().map(row_as_json).collect();
        sheet::export(export, &rows)?;
        let meeting = |(model, opponent, battles, rate): &_| json!({"model": model, "opponent": opponent, "num_battles": battles, "win_rate": rate});
        let as_json = || {
            json!({
                "ratings": rows,
                "num_votes": self.votes,
                "comparable": self.is_one_group(),
                "style_points": self.style_points.iter().copied().collect::<Value>(),
                "win_matrix": self.meetings.as_ref().map(|all| all.iter().map(meeting).collect::<Value>()),
                "notes": self.notes(),
            })
        };
        out.print(as_json, || self.text())
    }

    fn is_one_group(&self) -> bool {
        self.rows.iter().all(|(_, rating)| rating.group == 1)
    }

    fn notes(&self) -> Vec<String> {
        let notes = [
            (!self.is_one_group()).then(|| NOT_COMPARABLE.into()),
            self.rows.iter().any(|(_, rating)| rating.is_provisional()).then(provisional_note),
            style_note(self.style_points.iter().copied()),
        ];
        notes.into_iter().flatten().collect()
    }

    fn text(&self) -> String {
        let hidden = usize::from(self.is_one_group());
        let titles = [">Group", ">Rank", "Model", ">Rating (95%)", ">Wins", ">Losses", ">Ties"];
        let row = |(name, whole @ Rating { rating, upper, rank, group, record, .. }): &(String, Rating)| {
            let rating = units::with_interval(*rating, *upper, whole.is_provisional());
            let counts = [record.wins, record.losses, record.ties].map(|count| count.to_string());
            [group.to_string(), rank.to_string(), name.clone(), rating].into_iter().chain(counts).skip(hidden).collect()
        };
        let matrix = self.meetings.as_ref().map(|meetings| {
            let rates = meetings.iter().map(|(model, opponent, _, rate)| ((model.as_str(), opponent.as_str()), *rate));
            matrix(&Vec::from_iter(self.rows.iter().map(|(name, _)| name.as_str())), &rates.collect())
        });
        let notes = [format!("{} between {} models.", units::counted(self.votes as u64, "vote"), self.rows.len())]
            .into_iter()
            .chain(self.notes());
        let sections = [table_of(&titles[hidden..], self.rows.iter().map(row))].into_iter().chain(matrix);
        sections.chain([notes.collect::<Vec<_>>().join("\n")]).collect::<Vec<_>>().join("\n\n")
    }
}

fn row_as_json(
    (model, whole @ Rating { rating, lower, upper, rank, group, record, evidence }): &(String, Rating),
) -> Value {
    json!({
        "model": model,
        "rating": rating,
        "lower": lower,
        "upper": upper,
        "rank": rank,
        "group": group,
        "provisional": whole.is_provisional(),
        "num_battles": record.battles(),
        "num_wins": record.wins,
        "num_ties": record.ties,
        "num_voters": evidence.whole_voters(),
    })
}
