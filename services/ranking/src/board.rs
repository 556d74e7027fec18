//! From submissions and a board's votes to the rows of the leaderboard.

use std::collections::{HashMap, HashSet};

use gauntlet_chat::DEFAULT_LATENCY_BUDGET_SECONDS;
use gauntlet_proto::Timestamp;
use gauntlet_proto::v1::*;
use gauntlet_stats::style::Control;
use gauntlet_stats::{Proportion, Rating, matches, rate, throughput_at_budget, unbeaten};
use tonic::Status;

use crate::ledger::Board;

const HISTORY_POINTS: usize = 20;

/// By group and best first, with those that have no battle last.
pub fn leaderboard(
    board: &Board,
    submissions: Vec<Submission>,
    request: &GetLeaderboardRequest,
    now: i64,
) -> Result<Leaderboard, Status> {
    let control = match request.control() {
        RatingControl::Unspecified => Control::None,
        RatingControl::Length => Control::Length,
        RatingControl::Style => Control::Style,
    };
    let anchor = board.votes.entry(&request.anchor);
    if anchor.is_none() && !request.anchor.is_empty() {
        return Err(Status::invalid_argument(format!(
            "anchor: \"{:.80}\" has no rating on this board",
            request.anchor
        )));
    }
    let ratings = rate(board.votes.names().len(), &matches(&board.votes.all, control), anchor);
    let row = |submission: Submission| {
        let (rating, conduct) = (board.votes.entry(&submission.id), board.conduct(&submission.id));
        let row = Standing {
            num_failures: conduct.failures,
            failure_rate: Proportion::of(conduct.failures.into(), conduct.attempts).map(|it| it.share),
            paused: conduct.is_paused(now),
            num_left_out: conduct.left_out,
            ..unrated(submission)
        };
        rating.and_then(|entry| ratings.entries[entry]).into_iter().fold(row, rated)
    };
    let mut rows: Vec<_> = submissions.into_iter().map(row).collect();
    rows.sort_by(|a, b| {
        a.group.unwrap_or(u32::MAX).cmp(&b.group.unwrap_or(u32::MAX)).then(b.rating().total_cmp(&a.rating()))
    });
    count_attempts(&mut rows);
    rows.chunk_by_mut(|a, b| a.group == b.group).for_each(mark_pareto_optimal);

    rows.retain(|row| request.filter.as_ref().is_none_or(|filter| passes(row, filter)));
    for next in 1..rows.len() {
        let (above, below) = (&rows[next - 1], &rows[next]);
        rows[next - 1].indistinguishable_from_next =
            above.group.is_some() && above.group == below.group && above.lower() <= below.upper();
    }
    let style_points = control.features().iter().map(|&feature| feature.to_owned()).zip(ratings.style_points).collect();
    Ok(Leaderboard { standings: rows, style_points, ..Leaderboard::default() })
}

pub fn win_matrix(board: &Board, shown: &HashSet<String>) -> Vec<Meeting> {
    let names = board.votes.names();
    let both_ways = matches(&board.votes.all, Control::None).into_iter().flat_map(|it| [it, it.mirrored()]);
    let meetings = both_ways.filter(|played| shown.contains(&names[played.left])).map(|played| Meeting {
        submission_id: names[played.left].clone(),
        opponent_id: names[played.right].clone(),
        num_battles: played.battles(),
        win_rate: played.win_rate(),
    });
    meetings.collect()
}

/// Each point is a new fit of the votes up to one of the entry's battles, so it is what the board showed then.
pub fn history(board: &Board, id: &str) -> Vec<PastRating> {
    let Some(entry) = board.votes.entry(id) else { return Vec::new() };
    let own = board.votes.all.iter().zip(1..).filter(|(vote, _)| [vote.left, vote.right].contains(&(entry as u32)));
    let ends: Vec<usize> = own.map(|(_, end)| end).collect();
    let points = HISTORY_POINTS.min(ends.len());
    let earlier = (1..points).map(|point| ends[point * ends.len() / points - 1]);
    let past = |end: usize| {
        let Rating { rating, lower, upper, record, .. } = board.ratings_after(end).entries[entry]?;
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(board.times[end - 1] as u64);
        Some(PastRating { time: Some(time.into()), num_battles: record.battles(), rating, lower, upper })
    };
    earlier.chain([board.votes.all.len()]).filter_map(past).collect()
}

fn passes(row: &Standing, filter: &StandingFilter) -> bool {
    let in_order = |time: Timestamp| (time.seconds, time.nanos);
    let created = in_order(row.create_time.unwrap_or_default());
    (filter.model_group.is_empty() || filter.model_group == row.model_group)
        && (filter.developer.is_empty() || filter.developer == row.developer)
        && filter.min_parameters.is_none_or(|least| row.parameters.is_some_and(|count| count >= least))
        && filter.max_parameters.is_none_or(|most| row.parameters.is_some_and(|count| count <= most))
        && filter.since.is_none_or(|time| created >= in_order(time))
        && filter.before.is_none_or(|time| created < in_order(time))
}

fn count_attempts(rows: &mut [Standing]) {
    let mut attempts = HashMap::<_, u32>::new();
    rows.iter().for_each(|row| *attempts.entry(row.developer.clone()).or_default() += u32::from(row.rating.is_some()));
    rows.iter_mut().for_each(|row| row.developer_attempts = attempts[&row.developer]);
}

fn mark_pareto_optimal(group: &mut [Standing]) {
    let is_choice = |row: &&mut Standing| row.rating.is_some() && row.status() == SubmissionStatus::Deployed;
    let choices: Vec<_> = group.iter_mut().filter(is_choice).collect();
    let points: Vec<_> = choices.iter().map(|row| [row.rating, throughput(row), row.family_friendly_score]).collect();
    choices.into_iter().zip(unbeaten(&points)).for_each(|(row, is_unbeaten)| row.pareto_optimal = is_unbeaten);
}

/// A profile that never reached 3.7 s has no figure there, but the entry serves at least its peak.
fn throughput(row: &Standing) -> Option<f64> {
    let profile = row.latency_profile.as_ref()?;
    let is_under = profile.levels.iter().all(|level| level.mean_seconds <= DEFAULT_LATENCY_BUDGET_SECONDS);
    row.throughput_3p7s.or(is_under.then_some(profile.peak_throughput))
}

fn rated(row: Standing, Rating { rating, lower, upper, rank, group, record }: Rating) -> Standing {
    let wins = Proportion::of(f64::from(record.wins) + f64::from(record.ties) / 2.0, record.battles());
    Standing {
        rating: Some(rating),
        lower: Some(lower),
        upper: Some(upper),
        rank: Some(rank),
        group: Some(group),
        provisional: record.is_provisional(),
        num_battles: record.battles(),
        num_wins: record.wins,
        num_ties: record.ties,
        win_ratio: wins.map(|wins| wins.share),
        win_ratio_standard_error: wins.map(|wins| wins.standard_error),
        ..row
    }
}

fn unrated(submission: Submission) -> Standing {
    let spec = submission.spec.unwrap_or_default();
    let levels = submission.latency_profile.as_ref().map_or(&[][..], |profile| &profile.levels);
    let curve: Vec<_> = levels.iter().map(|level| (level.concurrency, level.mean_seconds)).collect();
    Standing {
        submission_id: submission.id,
        model: spec.model,
        display_name: spec.display_name,
        developer: spec.developer,
        model_group: spec.model_group,
        create_time: submission.create_time,
        status: submission.status,
        latency_seconds: levels.first().map(|level| level.p50_seconds),
        throughput_3p7s: throughput_at_budget(&curve, DEFAULT_LATENCY_BUDGET_SECONDS),
        latency_profile: submission.latency_profile.map(|profile| LatencyProfile { report: None, ..profile }),
        parameters: submission.model_info.map(|info| info.parameters),
        size_bytes: submission.artifact.as_ref().map(|artifact| artifact.size_bytes),
        quantization: submission.artifact.as_ref().map_or(spec.quantization, |artifact| artifact.quantization.clone()),
        quantization_report: submission.artifact.and_then(|artifact| artifact.report),
        failure: submission.failure,
        family_friendly_score: submission.safety.as_ref().and_then(|safety| safety.family_friendly_score),
        safety: submission.safety.map(|safety| SafetyScore { flagged: Vec::new(), ..safety }),
        ..Standing::default()
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_stats::Winner;

    use super::*;

    /// `scores` hold two ids, and how often each has beaten the other.
    fn board(scores: &[(&str, &str, u32, u32)]) -> Board {
        let mut board = Board::default();
        for &(left, right, wins, losses) in scores {
            for battle in 0..wins + losses {
                let winner = if battle < wins { Winner::Left } else { Winner::Right };
                board.votes.add(left, right, winner, Default::default());
                board.times.push(board.times.len() as i64 * 1000);
            }
        }
        board
    }

    /// Live, with its place as its size, its age, its peak throughput and its developer's name.
    fn entries(ids: &[&str]) -> Vec<Submission> {
        let entry = |(id, place): (&&str, u32)| Submission {
            id: (*id).into(),
            status: SubmissionStatus::Deployed.into(),
            spec: Some(SubmissionSpec {
                developer: (place % 2).to_string(),
                model_group: (*id).into(),
                ..Default::default()
            }),
            create_time: Some(Timestamp { seconds: place.into(), nanos: 0 }),
            model_info: Some(ModelInfo { parameters: place.into(), ..Default::default() }),
            latency_profile: Some(LatencyProfile { peak_throughput: place.into(), ..Default::default() }),
            ..Submission::default()
        };
        ids.iter().zip(0..).map(entry).collect()
    }

    fn rows(board: &Board, entries: Vec<Submission>, filter: StandingFilter) -> Vec<Standing> {
        leaderboard(board, entries, &GetLeaderboardRequest { filter: Some(filter), ..Default::default() }, 0)
            .unwrap()
            .standings
    }

    #[test]
    fn says_when_two_entries_cannot_be_told_apart() {
        let summary = |wins| {
            let rows = rows(&board(&[("a", "b", wins, 30 - wins)]), entries(&["idle", "a", "b"]), Default::default());
            rows.iter().map(|row| (row.rank, row.indistinguishable_from_next)).collect::<Vec<_>>()
        };
        assert_eq!(summary(18), [(Some(1), true), (Some(1), false), (None, false)]);
        assert_eq!(summary(24), [(Some(1), false), (Some(2), false), (None, false)]);
    }

    #[test]
    fn a_filter_takes_rows_away_and_moves_no_rating() {
        let (board, ids) = (board(&[("a", "b", 9, 1), ("b", "c", 9, 1)]), ["a", "b", "c"]);
        let (all, second) = (rows(&board, entries(&ids), Default::default()), Some(Timestamp { seconds: 1, nanos: 0 }));
        for (filter, expected) in [
            (StandingFilter { developer: "0".into(), ..Default::default() }, &[0, 2][..]),
            (StandingFilter { model_group: "c".into(), ..Default::default() }, &[2]),
            (StandingFilter { min_parameters: Some(1), max_parameters: Some(1), ..Default::default() }, &[1]),
            (StandingFilter { since: second, ..Default::default() }, &[1, 2]),
            (StandingFilter { before: second, ..Default::default() }, &[0]),
        ] {
            let found = rows(&board, entries(&ids), filter).into_iter().map(|row| (row.rating, row.rank));
            assert!(found.eq(expected.iter().map(|&row| (all[row].rating, all[row].rank))));
        }
    }

    #[test]
    fn an_entry_is_marked_unless_a_live_one_is_better_faster_and_as_safe() {
        let board =
            board(&[("fast", "slow", 9, 1), ("best", "fast", 9, 1), ("slow", "safe", 9, 1), ("gone", "best", 9, 1)]);
        let mut entries = entries(&["safe", "best", "slow", "fast", "gone"]);
        entries[0].safety = Some(SafetyScore { family_friendly_score: Some(0.9), ..Default::default() });
        entries[4].set_status(SubmissionStatus::Inactive);
        let marked = rows(&board, entries, Default::default()).into_iter().filter(|row| row.pareto_optimal);
        assert_eq!(marked.map(|row| row.submission_id).collect::<Vec<_>>(), ["best", "fast", "safe"]);
    }

    #[test]
    fn the_history_is_what_the_board_showed_then() {
        let (then, now) =
            (board(&[("a", "b", 15, 5)]), board(&[("a", "b", 15, 5), ("b", "a", 15, 5), ("b", "c", 1, 0)]));
        let past = history(&now, "a");
        assert!(past.iter().map(|point| point.num_battles).eq((2..=40).step_by(2)));
        for (point, board) in [(&past[9], &then), (&past[19], &now)] {
            assert!((point.rating - board.ratings_of(["a"].into_iter())[0].unwrap().rating).abs() < 1e-6);
        }
        assert_eq!((past[9].time.unwrap().seconds, history(&now, "idle").len()), (19, 0));
    }
}
