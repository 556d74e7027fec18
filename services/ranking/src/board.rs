//! From submissions and tallies of battles to the rows of the leaderboard.

use std::collections::HashMap;

use gauntlet_chat::DEFAULT_LATENCY_BUDGET_SECONDS;
use gauntlet_proto::v1::{LatencyProfile, Outcome, Standing, Submission};
use gauntlet_stats::{Match, Proportion, rate, throughput_at_budget};

use crate::store::Tally;

/// Best first, and those with no battle last.
pub fn standings(submissions: Vec<Submission>, tallies: &[Tally]) -> Vec<Standing> {
    let mut rows: Vec<_> = submissions.into_iter().map(unrated).collect();
    let row_of: HashMap<_, _> =
        rows.iter().enumerate().map(|(row, standing)| (standing.submission_id.clone(), row)).collect();
    let (mut entry_of, mut matches) = (HashMap::new(), Vec::new());
    for tally in tallies {
        let (Some(&left), Some(&right)) = (row_of.get(&tally.sides[0]), row_of.get(&tally.sides[1])) else { continue };
        let count = |outcome| if tally.outcome == outcome { tally.count } else { 0 };
        for (row, failed, win) in [(left, tally.failed[0], Outcome::Left), (right, tally.failed[1], Outcome::Right)] {
            rows[row].num_battles += tally.count - count(Outcome::Void);
            rows[row].num_wins += count(win);
            rows[row].num_ties += count(Outcome::Tie);
            rows[row].num_failures += if failed { tally.count } else { 0 };
        }
        if tally.outcome != Outcome::Void {
            let [left, right] = [left, right].map(|row| {
                let next = entry_of.len();
                *entry_of.entry(row).or_insert(next)
            });
            matches.push(Match {
                left,
                right,
                left_wins: count(Outcome::Left),
                right_wins: count(Outcome::Right),
                ties: count(Outcome::Tie),
                ..Match::default()
            });
        }
    }

    let ratings = rate(entry_of.len(), &matches, None).entries;
    for (row, entry) in entry_of {
        let (row, Some(rating)) = (&mut rows[row], ratings[entry]) else { continue };
        (row.rating, row.lower, row.upper, row.rank) =
            (Some(rating.rating), Some(rating.lower), Some(rating.upper), Some(rating.rank));
        let wins = Proportion::of(f64::from(row.num_wins) + f64::from(row.num_ties) / 2.0, row.num_battles);
        (row.win_ratio, row.win_ratio_standard_error) = wins.map(|wins| (wins.share, wins.standard_error)).unzip();
    }
    let rating = |row: &Standing| row.rating.unwrap_or(f64::NEG_INFINITY);
    rows.sort_by(|a, b| rating(b).total_cmp(&rating(a)));
    for next in 1..rows.len() {
        rows[next - 1].indistinguishable_from_next =
            rows[next - 1].lower.zip(rows[next].upper).is_some_and(|(lower, upper)| lower <= upper);
    }
    rows
}

fn unrated(submission: Submission) -> Standing {
    let spec = submission.spec.unwrap_or_default();
    let levels = submission.latency_profile.as_ref().map_or(&[][..], |profile| &profile.levels);
    let curve: Vec<_> = levels.iter().map(|level| (level.concurrency, level.mean_seconds)).collect();
    Standing {
        submission_id: submission.id,
        model: spec.model,
        display_name: spec.display_name,
        status: submission.status,
        latency_seconds: levels.first().map(|level| level.p50_seconds),
        throughput_3p7s: throughput_at_budget(&curve, DEFAULT_LATENCY_BUDGET_SECONDS),
        latency_profile: submission.latency_profile.map(|profile| LatencyProfile { report: None, ..profile }),
        parameters: submission.model_info.map(|info| info.parameters),
        size_bytes: submission.artifact.as_ref().map(|artifact| artifact.size_bytes),
        quantization: submission.artifact.as_ref().map_or(spec.quantization, |artifact| artifact.quantization.clone()),
        quantization_report: submission.artifact.and_then(|artifact| artifact.report),
        failure: submission.failure,
        ..Standing::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn board(tallies: &[(&str, &str, Outcome, u32)]) -> Vec<Standing> {
        let tally = |&(left, right, outcome, count): &(&str, &str, Outcome, u32)| Tally {
            sides: [left.into(), right.into()],
            failed: [outcome == Outcome::Void, false],
            outcome,
            count,
        };
        let submissions = ["idle", "a", "b"].map(|id| Submission { id: id.into(), ..Submission::default() });
        standings(submissions.into(), &tallies.iter().map(tally).collect::<Vec<_>>())
    }

    #[test]
    fn counts_both_sides_and_leaves_void_battles_out() {
        let rows = board(&[
            ("a", "b", Outcome::Right, 5),
            ("b", "a", Outcome::Right, 3),
            ("a", "b", Outcome::Tie, 2),
            ("a", "b", Outcome::Void, 4),
        ]);
        let counts: Vec<_> = rows
            .iter()
            .map(|row| (row.submission_id.as_str(), row.num_battles, row.win_ratio, row.num_failures))
            .collect();
        assert_eq!(counts, [("b", 10, Some(0.6), 0), ("a", 10, Some(0.4), 4), ("idle", 0, None, 0)]);
        assert_eq!(rows[2].rating, None);
    }

    #[test]
    fn says_when_two_entries_cannot_be_told_apart() {
        let summary = |wins| {
            let rows = board(&[("a", "b", Outcome::Left, wins), ("a", "b", Outcome::Right, 30 - wins)]);
            rows.iter().map(|row| (row.rank, row.indistinguishable_from_next)).collect::<Vec<_>>()
        };
        assert_eq!(summary(18), [(Some(1), true), (Some(1), false), (None, false)]);
        assert_eq!(summary(24), [(Some(1), false), (Some(2), false), (None, false)]);
    }
}
