//! Answers which of several submissions to ship.

mod contest;
mod cost;
mod notes;
mod reason;
mod report;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::{RankingVerdict, Submission};
use gauntlet_requests::in_range;
use gauntlet_spine::now_millis;
use tonic::Status;

use self::contest::{Contest, Entrant};
use crate::arena::Arena;
use crate::fits::{Coverage, RatingMethod};
use crate::head_to_head::PairResult;
use crate::ledger::Board;
use crate::store::unavailable;
use crate::{Shared, judge};

pub const MAX_CANDIDATES: usize = 100;
const DEFAULT_CANDIDATES: usize = 20;

pub struct VerdictQuery {
    /// If this is empty, the best-rated live submissions are the candidates.
    pub candidates: Vec<String>,
    pub baseline: String,
    pub board: String,
    /// Whether to ask the judge for the battles that the verdict still needs.
    pub requests_battles: bool,
}

impl VerdictQuery {
    pub async fn answer(&self, shared: &Shared, arena: &Arena) -> Result<RankingVerdict, Status> {
        let (submissions, schedule) = (self.submissions(shared).await?, arena.schedule);
        let has_baseline = !self.baseline.is_empty();
        let contest = shared.ledger.read(&self.board, |board| {
            let ids = Vec::from_iter(submissions.iter().map(|submission| submission.id.as_str()));
            let votes = (self.board == HUMAN_BOARD).then(|| board.meetings_among(&ids));
            // On a judge's board, only the current conversations count, and each counts once.
            let result = |own: &Submission, other: &Submission| match (&votes, [&*own.id, &*other.id]) {
                (Some(votes), pair) => votes.get(&pair).map(PairResult::of).unwrap_or_default(),
                (None, pair) => board.head_to_head.between(pair).result,
            };
            let entrant = |own: &Submission| Entrant {
                submission: own.clone(),
                ineligible: contest::why_ineligible(
                    own,
                    board.head_to_head.replies(&own.id),
                    shared.screen.safety_floor,
                ),
                replies: board.head_to_head.replies(&own.id).clone(),
                pair_results: submissions.iter().map(|other| result(own, other)).collect(),
            };
            let entrants = submissions.iter().map(entrant).collect();
            Contest::new(entrants, has_baseline.then_some(0), schedule.margin, self.board == HUMAN_BOARD)
        });
        let battles_remaining =
            if self.board == arena.judge.name { self.remaining(shared, arena, &contest).await? } else { 0 };
        let mut verdict = RankingVerdict { board: self.board.clone(), battles_remaining, ..contest.verdict() };
        if battles_remaining > 0 {
            verdict.blocked_by = arena.blocked_by(|id| submissions.iter().any(|it| it.id == id));
        }
        if !contest.by_people {
            let model = arena.judge.model_of(&self.board);
            let check = judge::check::latest(&arena.judge, shared, &self.board).await?;
            verdict.notes.extend(notes::of_the_judge(&contest, model, check.as_ref()));
        }
        Ok(verdict)
    }

    /// The baseline comes first, if there is one.
    async fn submissions(&self, shared: &Shared) -> Result<Vec<Submission>, Status> {
        in_range("submission_ids: number of submissions", self.candidates.len(), 0..=MAX_CANDIDATES)?;
        let candidates =
            if self.candidates.is_empty() { self.best_live(shared).await? } else { self.candidates.clone() };
        let (baseline, mut seen) = (Some(self.baseline.clone()).filter(|id| !id.is_empty()), HashSet::new());
        let ids = Vec::from_iter(baseline.into_iter().chain(candidates).filter(|id| seen.insert(id.clone())));
        if ids.is_empty() {
            return Err(Status::failed_precondition("no submission is live, so there is nothing to recommend"));
        }
        let field = |id: &String| if *id == self.baseline { "baseline" } else { "submission_ids" };
        let missing = |id: &String| Status::not_found(format!("{}: there is no submission \"{id:.80}\"", field(id)));
        if let Some(id) = shared.roster.read(|all| ids.iter().find(|id| !all.contains_key(id.as_str()))) {
            return Err(missing(id));
        }
        let mut found = shared.submissions(ids.clone()).await?;
        ids.iter().map(|id| found.remove(id).map(|it| *it).ok_or_else(|| missing(id))).collect()
    }

    async fn best_live(&self, shared: &Shared) -> Result<Vec<String>, Status> {
        let (fit, live) =
            (shared.fits.get(&RatingMethod::plain(&self.board), Coverage::Most).await?, shared.roster.live());
        let ids = || live.iter().map(|submission| submission.id.as_str());
        let ratings = shared.ledger.read(&self.board, |board| fit.among_live(&board.tally, ids()));
        let mut rated = Vec::from_iter(ratings.iter().map(|it| it.map_or(f64::MIN, |it| it.rating)).zip(ids()));
        rated.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(rated.into_iter().take(DEFAULT_CANDIDATES).map(|(_, id)| id.to_owned()).collect())
    }

    /// Returns how many battles the verdict still needs. Battles stored since `contest` was read count as remaining,
    /// because a verdict that reports none must be final.
    async fn remaining(&self, shared: &Shared, arena: &Arena, contest: &Contest) -> Result<u32, Status> {
        let (mut remaining, mut open, mut moot, behind) = (0, Vec::new(), Vec::new(), contest.clearly_behind());
        for ([own, other], family) in contest.deciding_pairs() {
            let ids = [own, other].map(|index| contest.entrants[index].id());
            if contest.is_moot([own, other], &behind) {
                moot.push((ids, family));
                continue;
            }
            let pair = arena.matchmaker.requested(ids, family).await?;
            let battles = shared.ledger.read(&self.board, |Board { head_to_head, .. }| {
                let since = head_to_head.between(ids).result.record.battles()
                    - contest.entrants[own].pair_results[other].record.battles();
                arena.schedule.needed(&pair, head_to_head) as u32 + since
            });
            remaining += battles;
            open.extend((battles > 0).then_some((ids, family)));
        }
        if self.requests_battles {
            shared.store.request_comparisons(&open, now_millis()).await.map_err(unavailable)?;
            shared.store.withdraw_comparisons(&moot).await.map_err(unavailable)?;
        }
        Ok(remaining)
    }
}
