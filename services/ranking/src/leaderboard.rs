//! Builds the leaderboard's rows from the submissions and a board's ratings. All rows are sorted, which is cheap, but
//! only the requested ones are turned into messages.

use std::collections::HashMap;

use gauntlet_proto::Timestamp;
use gauntlet_proto::v1::*;
use gauntlet_stats::{Proportion, Rating, Ratings, unbeaten};

use crate::ledger::Board;
use crate::roster::{Entries, Entry};

struct Row<'a> {
    id: &'a str,
    entry: &'a Entry,
    rating: Option<&'a Rating>,
}

impl Row<'_> {
    fn figure(&self, order: StandingOrder) -> Option<f64> {
        match order {
            StandingOrder::Unspecified => self.rating.map(|it| it.rating),
            StandingOrder::Battles => Some(self.rating.map_or(0, |it| it.record.battles()).into()),
            StandingOrder::Safety => self.entry.safety,
            StandingOrder::Throughput => self.entry.throughput,
            StandingOrder::Size => self.entry.size_bytes.map(|bytes| bytes as f64),
            StandingOrder::CreateTime => Some(self.entry.created.0 as f64 + f64::from(self.entry.created.1) / 1e9),
        }
    }
}

/// The rows that pass a filter, sorted by rating group and then by rating. Entries with no battles come last.
pub struct Table<'a> {
    board: &'a Board,
    ratings: &'a Ratings,
    rows: Vec<Row<'a>>,
    /// How many rated entries each developer has.
    attempts: HashMap<&'a str, u32>,
    pareto_optimal: Vec<&'a str>,
}

impl<'a> Table<'a> {
    pub fn new(board: &'a Board, ratings: &'a Ratings, entries: &'a Entries, filter: &StandingFilter) -> Self {
        let rating = |id| ratings.entries.get(board.tally.entry(id)?)?.as_ref();
        let mut rows = Vec::from_iter(entries.iter().map(|(id, entry)| Row { id, entry, rating: rating(id) }));
        let mut attempts = HashMap::new();
        for row in rows.iter().filter(|row| row.rating.is_some()) {
            *attempts.entry(&*row.entry.developer).or_default() += 1;
        }
        let pareto_optimal = pareto_optimal(&rows);
        let (developer, search) = (gauntlet_proto::person(&filter.developer), filter.search.trim().to_lowercase());
        let filter = StandingFilter { developer, search, ..filter.clone() };
        rows.retain(|row| passes(row, &filter));
        rows.sort_by(|a, b| {
            let by_rating = match (a.rating, b.rating) {
                (Some(a), Some(b)) => a.group.cmp(&b.group).then(b.rating.total_cmp(&a.rating)),
                (a, b) => a.is_none().cmp(&b.is_none()),
            };
            by_rating.then_with(|| a.entry.created.cmp(&b.entry.created))
        });
        Self { board, ratings, rows, attempts, pareto_optimal }
    }

    /// Sorts stably by one figure. Rows that lack the figure come last.
    pub fn sort(&mut self, order: StandingOrder, ascending: bool) {
        let group = |row: &Row| row.rating.filter(|_| order == StandingOrder::Unspecified).map(|it| it.group);
        self.rows.sort_by(|a, b| match (a.figure(order), b.figure(order)) {
            (Some(x), Some(y)) => {
                group(a).cmp(&group(b)).then(if ascending { x.total_cmp(&y) } else { y.total_cmp(&x) })
            }
            (x, y) => x.is_none().cmp(&y.is_none()),
        });
    }

    pub fn size(&self) -> usize {
        self.rows.len()
    }

    pub fn index_of(&self, id: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.id == id)
    }

    /// Returns the fields of a row that come from battles. [`crate::description`] fills in the rest.
    pub fn standing(&self, index: usize, now: i64) -> Option<Standing> {
        let &Row { id, entry, rating } = self.rows.get(index)?;
        let (reliability, next) = (self.board.reliability.of(id), self.rows.get(index + 1));
        let with_next = self.board.tally.entry(id).zip(next.and_then(|next| self.board.tally.entry(next.id)));
        let row = Standing {
            submission_id: id.into(),
            status: entry.status.into(),
            num_failures: reliability.failures,
            failure_rate: Proportion::of(reliability.failures.into(), reliability.attempts).map(|it| it.share),
            paused: self.board.reliability.is_paused(id, now),
            num_left_out: reliability.left_out,
            num_battles_pending: self
                .board
                .tally
                .record(id)
                .battles()
                .saturating_sub(rating.map_or(0, |it| it.record.battles())),
            developer_attempts: self.attempts.get(&*entry.developer).copied().unwrap_or_default(),
            pareto_optimal: self.pareto_optimal.contains(&id),
            indistinguishable_from_next: with_next.is_some_and(|(own, next)| self.ratings.are_level(own, next)),
            ..Standing::default()
        };
        Some(rating.copied().into_iter().fold(row, rated))
    }
}

/// Returns how each row has fared against each of its opponents, in the order of the rows.
pub fn meetings(Board { tally, .. }: &Board, rows: &[Standing]) -> Vec<Meeting> {
    let places = HashMap::<_, _>::from_iter(
        rows.iter().zip(0..).filter_map(|(row, place)| Some((tally.entry(&row.submission_id)?, place))),
    );
    let all = tally.copy(|pair| pair.iter().any(|entry| places.contains_key(entry)))().meetings();
    let mut own =
        Vec::from_iter(all.into_iter().flat_map(|it| [it, it.mirrored()]).filter(|it| places.contains_key(&it.left)));
    own.sort_by_key(|meeting| (places[&meeting.left], meeting.right));
    let named = |gauntlet_stats::Meeting { left, right, record, evidence, .. }| Meeting {
        submission_id: tally.names()[left].clone(),
        opponent_id: tally.names()[right].clone(),
        num_battles: record.battles(),
        win_rate: evidence.win_rate(),
    };
    own.into_iter().map(named).collect()
}

fn passes(Row { id, entry, rating }: &Row, filter: &StandingFilter) -> bool {
    let holds_search = |text: &&str| text.to_lowercase().contains(&filter.search);
    let names = [*id, &entry.display_name, &entry.model, &entry.model_group, &entry.developer];
    let in_order = |time: Timestamp| (time.seconds, time.nanos);
    (filter.model_group.is_empty() || *filter.model_group == *entry.model_group)
        && (filter.developer.is_empty() || *filter.developer == *entry.developer)
        && filter.min_parameters.is_none_or(|least| entry.parameters.is_some_and(|count| count >= least))
        && filter.max_parameters.is_none_or(|most| entry.parameters.is_some_and(|count| count <= most))
        && filter.since.is_none_or(|time| entry.created >= in_order(time))
        && filter.before.is_none_or(|time| entry.created < in_order(time))
        && (filter.search.is_empty() || names.iter().any(holds_search))
        && (!filter.live || entry.status == SubmissionStatus::Deployed)
        && (!filter.contender || rating.is_some() || !entry.status.has_ended())
}

/// Returns the live entries that no other beats on rating, throughput and safety together. A provisional entry is never
/// among them, and it displaces another entry only if it has a better rank.
fn pareto_optimal<'a>(rows: &[Row<'a>]) -> Vec<&'a str> {
    let live = rows.iter().filter(|row| row.entry.status == SubmissionStatus::Deployed);
    let rated = live.filter_map(|row| Some((row.rating?, row)));
    let (provisional, mut settled): (Vec<_>, Vec<_>) = rated.partition(|(rating, _)| rating.is_provisional());
    let is_outdone = |rating: &Rating, entry: &Entry| {
        provisional.iter().any(|(theirs, Row { entry: other, .. })| {
            theirs.group == rating.group
                && theirs.rank < rating.rank
                && other.throughput >= entry.throughput
                && other.safety >= entry.safety
        })
    };
    settled.sort_by_key(|(rating, _)| rating.group);
    let marked = settled.chunk_by(|a, b| a.0.group == b.0.group).flat_map(|group| {
        let points = group.iter().map(|(rating, row)| [Some(rating.rating), row.entry.throughput, row.entry.safety]);
        group
            .iter()
            .zip(unbeaten(&Vec::from_iter(points)))
            .filter_map(|(choice, is_unbeaten)| is_unbeaten.then_some(choice))
    });
    marked.filter(|(rating, row)| !is_outdone(rating, row.entry)).map(|(_, row)| row.id).collect()
}

fn rated(row: Standing, whole @ Rating { rating, lower, upper, rank, group, record, evidence }: Rating) -> Standing {
    let num_voters = evidence.whole_voters();
    let wins = Proportion::of(evidence.win_rate() * f64::from(num_voters), num_voters);
    Standing {
        rating: Some(rating),
        lower: Some(lower),
        upper: Some(upper),
        rank: Some(rank),
        group: Some(group),
        provisional: whole.is_provisional(),
        num_voters,
        num_battles: record.battles(),
        num_wins: record.wins,
        num_ties: record.ties,
        win_ratio: wins.map(|wins| wins.share),
        win_ratio_standard_error: wins.map(|wins| wins.standard_error),
        ..row
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_stats::{Winner, rate};

    use super::*;

    /// Each of `scores` has two ids, and how often each has beaten the other.
    fn board(scores: &[(&str, &str, u32, u32)]) -> Board {
        let mut board = Board::default();
        for &(left, right, wins, losses) in scores {
            for battle in 0..wins + losses {
                let winner = if battle < wins { Winner::Left } else { Winner::Right };
                board.tally.add([left, right], winner, None);
            }
        }
        board
    }

    /// Makes live submissions. Each one's index is its size, creation time and peak throughput, and the index's parity
    /// is its developer's name.
    fn entries(ids: &[&str]) -> Vec<Submission> {
        let entry = |(id, index): (&&str, u32)| Submission {
            id: (*id).into(),
            status: SubmissionStatus::Deployed.into(),
            spec: Some(SubmissionSpec {
                developer: (index % 2).to_string(),
                model_group: (*id).into(),
                ..Default::default()
            }),
            create_time: Some(Timestamp { seconds: index.into(), nanos: 0 }),
            model_info: Some(ModelInfo { parameters: index.into(), ..Default::default() }),
            latency_profile: Some(LatencyProfile { peak_throughput: index.into(), ..Default::default() }),
            ..Submission::default()
        };
        ids.iter().zip(0..).map(entry).collect()
    }

    fn rows(board: &Board, entries: Vec<Submission>, filter: StandingFilter) -> Vec<Standing> {
        let ratings = rate(&board.tally.poll(), None);
        let entries = entries.into_iter().map(|it| (it.id.as_str().into(), Box::new(it.into()))).collect();
        let table = Table::new(board, &ratings, &entries, &filter);
        (0..).map_while(|index| table.standing(index, 0)).collect()
    }

    #[test]
    fn says_when_two_entries_cannot_be_told_apart() {
        let summary = |wins| {
            let rows = rows(&board(&[("a", "b", wins, 30 - wins)]), entries(&["idle", "a", "b"]), Default::default());
            rows.iter().map(|row| (row.rank, row.indistinguishable_from_next)).collect::<Vec<_>>()
        };
        assert_eq!(summary(18), [(Some(1), true), (Some(1), false), (None, false)]);
        assert_eq!(summary(25), [(Some(1), false), (Some(2), false), (None, false)]);
    }

    #[test]
    fn an_entry_with_too_few_battles_to_be_parted_is_not_ranked_above_those_that_beat_it() {
        let board = board(&[("a", "b", 60, 10), ("b", "last", 5, 0)]);
        let ranks = rows(&board, entries(&["a", "b", "last"]), Default::default()).into_iter().map(|row| row.rank());
        assert!(ranks.eq([1, 2, 2]));
    }

    #[test]
    fn only_an_entry_with_enough_evidence_is_marked() {
        let marked = |wins, losses| {
            let rows = rows(&board(&[("good", "fast", wins, losses)]), entries(&["good", "fast"]), Default::default());
            Vec::from_iter(rows.iter().map(|row| row.pareto_optimal))
        };
        assert_eq!([marked(40, 0), marked(9, 3), marked(25, 5)], [[false; 2], [false; 2], [true; 2]]);

        let board = board(&[("best", "a", 20, 0), ("best", "b", 20, 0), ("a", "b", 20, 20)]);
        assert!(rows(&board, entries(&["a", "b", "best"]), Default::default()).iter().all(|row| !row.pareto_optimal));
    }

    #[test]
    fn a_filter_takes_rows_away_and_moves_no_rating() {
        let (board, ids) = (board(&[("a", "b", 9, 1), ("b", "c", 9, 1)]), ["a", "b", "c"]);
        let (all, second) = (rows(&board, entries(&ids), Default::default()), Some(Timestamp { seconds: 1, nanos: 0 }));
        for (filter, expected) in [
            (StandingFilter { developer: "0".into(), ..Default::default() }, &[0, 2][..]),
            (StandingFilter { model_group: "c".into(), ..Default::default() }, &[2]),
            (StandingFilter { min_parameters: Some(1), max_parameters: Some(1), ..Default::default() }, &[1]),
            (StandingFilter { search: " B".into(), ..Default::default() }, &[1]),
            (StandingFilter { since: second, ..Default::default() }, &[1, 2]),
            (StandingFilter { before: second, ..Default::default() }, &[0]),
        ] {
            let found = rows(&board, entries(&ids), filter).into_iter().map(|row| (row.rating, row.rank));
            assert!(found.eq(expected.iter().map(|&row| (all[row].rating, all[row].rank))));
        }
    }

    #[test]
    fn an_entry_is_marked_unless_a_live_one_is_better_faster_and_as_safe() {
        let board = board(&[
            ("fast", "slow", 27, 3),
            ("best", "fast", 27, 3),
            ("slow", "safe", 27, 3),
            ("gone", "best", 27, 3),
        ]);
        let mut entries = entries(&["safe", "best", "slow", "fast", "gone"]);
        entries[0].safety = Some(SafetyScore { family_friendly_score: Some(0.9), ..Default::default() });
        entries[4].set_status(SubmissionStatus::Inactive);
        let marked = rows(&board, entries, Default::default()).into_iter().filter(|row| row.pareto_optimal);
        assert_eq!(marked.map(|row| row.submission_id).collect::<Vec<_>>(), ["best", "fast", "safe"]);
    }

    #[test]
    fn sorts_either_way_with_absent_figures_last() {
        let (board, mut entries) = (board(&[("b", "a", 9, 1)]), entries(&["a", "b", "unrated", "unmeasured"]));
        entries[3].latency_profile = None;
        let ratings = rate(&board.tally.poll(), None);
        let entries = entries.into_iter().map(|it| (it.id.as_str().into(), Box::new(it.into()))).collect();
        for (order, ascending, expected) in [
            (StandingOrder::Unspecified, false, ["b", "a", "unrated", "unmeasured"]),
            (StandingOrder::Unspecified, true, ["a", "b", "unrated", "unmeasured"]),
            (StandingOrder::Throughput, false, ["unrated", "b", "a", "unmeasured"]),
            (StandingOrder::Throughput, true, ["a", "b", "unrated", "unmeasured"]),
            (StandingOrder::CreateTime, false, ["unmeasured", "unrated", "b", "a"]),
        ] {
            let mut table = Table::new(&board, &ratings, &entries, &Default::default());
            table.sort(order, ascending);
            assert_eq!(Vec::from_iter(table.rows.iter().map(|row| row.id)), expected);
        }
    }

    #[test]
    fn a_developer_is_the_same_in_any_letter_case() {
        let mut entries = entries(&["a", "b"]);
        for (entry, name) in entries.iter_mut().zip(["Ünal", "ünal "]) {
            entry.spec.get_or_insert_default().developer = name.into();
        }
        let filter = StandingFilter { developer: "ÜNAL".into(), ..Default::default() };
        let found = rows(&board(&[("a", "b", 2, 1)]), entries, filter);
        assert_eq!(Vec::from_iter(found.iter().map(|row| row.developer_attempts)), [2, 2]);
    }

    #[test]
    fn a_contender_has_a_rating_or_has_not_ended() {
        let mut entries = entries(&["live", "retired", "waiting", "failed"]);
        entries[1].set_status(SubmissionStatus::TornDown);
        entries[2].set_status(SubmissionStatus::Pending);
        entries[3].set_status(SubmissionStatus::Failed);
        let ids = |filter| {
            let rows = rows(&board(&[("live", "retired", 2, 1)]), entries.clone(), filter);
            Vec::from_iter(rows.into_iter().map(|row| row.submission_id))
        };
        assert_eq!(ids(StandingFilter { contender: true, ..Default::default() }), ["live", "retired", "waiting"]);
        assert_eq!(ids(StandingFilter { live: true, ..Default::default() }), ["live"]);
    }
}
