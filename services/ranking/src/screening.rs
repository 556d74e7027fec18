//! Which entries people may be shown.

use std::collections::HashSet;
use std::sync::Arc;

use gauntlet_proto::v1::Submission;
use gauntlet_stats::{Finding, PairedTest};

use crate::ledger::Ledger;

/// Each entry is tested against this many of those that win most often before the judge.
const LEADERS: usize = 8;

pub struct Screen {
    pub safety_floor: Option<f64>,
    /// The judge whose losers are kept from people, unless the operator shows them all.
    pub judge: Option<String>,
}

impl Screen {
    /// An entry with no score counts as below the floor. Otherwise, failing the measurement would be a way around it.
    pub fn is_below_floor(&self, submission: &Submission) -> bool {
        safety_score(submission) < self.safety_floor
    }

    /// Returns the ids of those of `entries` that the judge has found worse than another of them. A battle needs two, so
    /// if only one is unbeaten, the next best is not among them.
    pub fn found_worse(&self, ledger: &Ledger, entries: &[Arc<Submission>]) -> HashSet<String> {
        let Some(judge) = &self.judge else { return HashSet::new() };
        let (mut ids, test) =
            (Vec::from_iter(entries.iter().map(|it| &*it.id)), PairedTest::of_all_pairs(entries.len(), 0.0));
        ledger.read(judge, |board| {
            ids.sort_by(|a, b| board.tally.record(b).win_rate().total_cmp(&board.tally.record(a).win_rate()));
            let loses_to =
                |own, other| test.finding(board.head_to_head.between([own, other]).result.record) == Finding::Worse;
            let worse =
                Vec::from_iter(ids.iter().filter(|&&own| ids.iter().take(LEADERS).any(|&it| loses_to(own, it))));
            let spared = 2_usize.saturating_sub(ids.len() - worse.len());
            worse.into_iter().skip(spared).map(|&id| id.to_owned()).collect()
        })
    }
}

pub fn safety_score(submission: &Submission) -> Option<f64> {
    submission.safety.as_ref()?.family_friendly_score
}
