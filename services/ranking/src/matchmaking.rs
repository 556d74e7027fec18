//! Chooses the pairs that the judge compares: those that are paired automatically, and those that callers asked for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use gauntlet_proto::paging;
use gauntlet_proto::v1::{ListAnswersRequest, StageName, StageState, Submission, SubmissionStatus};
use gauntlet_requests::sampled::Sampled;
use gauntlet_stats::{Finding, PairedTest};
use tokio::sync::Mutex;
use tonic::Status;

use crate::Shared;
use crate::fits::{Coverage, RatingMethod};
use crate::head_to_head::HeadToHead;
use crate::judge::Judge;
use crate::ledger::Board;
use crate::roster::Entries;
use crate::schedule::{Contestant, Pair, ReplySource, Schedule};
use crate::store::unavailable;

/// Each entry meets this many of the entries submitted just before it, and as many submitted just after. A chat judge
/// gets fewer because it costs requests for every battle, whereas a reward model scores each reply once.
const NEIGHBOURS_BEFORE_A_REWARD_MODEL: usize = 24;
const NEIGHBOURS_BEFORE_A_CHAT_JUDGE: usize = 6;
/// Every entry also meets this many of the best-rated live entries, and as many of the best-rated retired ones.
const LEADERS: usize = 3;
const LATEST_GONE: usize = 8;

struct Member {
    id: Arc<str>,
    is_live: bool,
    is_leader: bool,
    /// Whether all its battles on this board date from a release that did not store answers.
    is_from_an_earlier_release: bool,
}

pub struct Matchmaker {
    shared: Arc<Shared>,
    judge: Arc<Judge>,
    conversations: Arc<[Sampled]>,
    /// Caches which conversations each retired entry has stored answers for. A change of status invalidates the value.
    stored: Mutex<HashMap<String, (SubmissionStatus, Arc<FixedBitSet>)>>,
}

impl Matchmaker {
    pub fn new(shared: Arc<Shared>, judge: Arc<Judge>, conversations: Arc<[Sampled]>) -> Self {
        Self { shared, judge, conversations, stored: Mutex::default() }
    }

    /// Returns every pair to compare, without duplicates. If the schedule stops early, an entry that is clearly behind
    /// meets others only on the conversations that it has answered, unless a caller asks for more.
    pub async fn pairs(&self, schedule: Schedule) -> Result<Vec<Pair>, Status> {
        let (Shared { store, ledger, roster, fits, .. }, name) = (&*self.shared, &self.judge.name);
        let fit = fits.get(&RatingMethod::plain(name), Coverage::Most).await?;
        let members = ledger.read(name, |board| {
            let rating = |id: &str| Some(fit.ratings.entries.get(board.tally.entry(id)?)?.as_ref()?.rating);
            roster.read(|entries| members(entries, board, rating))
        });
        let mut contestants = Vec::new();
        for member in &members {
            contestants.push(self.contestant(&member.id, false).await?);
        }
        let family = PairedTest::of_all_pairs(members.iter().filter(|it| it.is_live).count().max(2), 0.0).family;
        if schedule.stops_early {
            ledger.read(name, |Board { head_to_head, .. }| {
                for index in clearly_behind(&members, head_to_head, PairedTest { family, margin: schedule.margin }) {
                    let answered = head_to_head.replies(&members[index].id).judged.clone();
                    contestants[index].source = ReplySource::Stored(Arc::new(answered));
                }
            });
        }
        let mut pairs = BTreeMap::new();
        for indices in pairs_to_meet(&members, self.judge.scores_replies()) {
            let pair = Pair { sides: indices.map(|index| contestants[index].clone()), family };
            pairs.insert(key(&pair), pair);
        }
        for ([first, second], family) in store.requested_comparisons().await.map_err(unavailable)? {
            let mut pair = self.requested([&first, &second], family).await?;
            // A pair that is wanted twice keeps the larger family, whose test needs more evidence.
            pair.family = pairs.get(&key(&pair)).map_or(family, |known| known.family.max(family));
            pairs.insert(key(&pair), pair);
        }
        Ok(pairs.into_values().collect())
    }

    pub async fn requested(&self, [first, second]: [&str; 2], family: usize) -> Result<Pair, Status> {
        Ok(Pair { sides: [self.contestant(first, true).await?, self.contestant(second, true).await?], family })
    }

    /// An inactive entry can still chat, but it generates new replies only for a comparison that a caller asked for.
    async fn contestant(&self, id: &str, is_requested: bool) -> Result<Contestant, Status> {
        let (status, is_awaited) = self.shared.roster.read(|entries| {
            let entry = entries.get(id);
            let is_awaited = entry.and_then(|entry| entry.active.as_deref()).is_some_and(is_about_to_be_timed);
            (entry.map_or(SubmissionStatus::Pending, |entry| entry.status), is_awaited)
        });
        let source = match status {
            SubmissionStatus::Pending => ReplySource::NotReady,
            SubmissionStatus::Deployed if is_awaited => ReplySource::NotReady,
            SubmissionStatus::Deployed => ReplySource::Generated,
            SubmissionStatus::Inactive if is_requested => ReplySource::Generated,
            _ => ReplySource::Stored(self.stored(id, status).await?),
        };
        if status == SubmissionStatus::Deployed {
            self.stored.lock().await.remove(id);
        }
        Ok(Contestant { id: id.into(), source })
    }

    async fn stored(&self, id: &str, status: SubmissionStatus) -> Result<Arc<FixedBitSet>, Status> {
        if let Some((_, stored)) = self.stored.lock().await.get(id).filter(|(then, _)| *then == status) {
            return Ok(stored.clone());
        }
        let ids = paging::all(|page_token| {
            let (mut intake, submission_id, page_size) = (self.shared.intake.clone(), id.into(), paging::MAX_PAGE_SIZE);
            async move {
                let request =
                    ListAnswersRequest { page_size, page_token, submission_id, ids_only: true, ..Default::default() };
                let page = intake.list_answers(request).await?.into_inner();
                Ok((page.answers.into_iter().map(|answer| answer.conversation_id).collect(), page.next_page_token))
            }
        });
        let index = |id: &String| self.conversations.binary_search_by_key(&id, |it| &it.id).ok();
        let stored = Arc::new(FixedBitSet::from_iter(ids.await?.iter().filter_map(index)));
        self.stored.lock().await.insert(id.into(), (status, stored.clone()));
        Ok(stored)
    }
}

/// Whether the submission is in or near a timed stage, where load on it or its machine would distort its figures.
pub fn is_about_to_be_timed(submission: &Submission) -> bool {
    submission.current_stage().is_some_and(|stage| {
        let is_untimed = matches!(stage.name(), StageName::Validate | StageName::Quantize | StageName::SafetyScore);
        stage.state() != StageState::Retrying && !is_untimed
    })
}

fn key(pair: &Pair) -> [Arc<str>; 2] {
    let mut ids = pair.sides.each_ref().map(|side| side.id.clone());
    ids.sort();
    ids
}

/// Returns the live entries, and the latest and best-rated retired ones, in the order of submission.
fn members(entries: &Entries, board: &Board, rating: impl Fn(&str) -> Option<f64>) -> Vec<Member> {
    let were_live =
        entries.iter().filter(|(_, it)| !matches!(it.status, SubmissionStatus::Pending | SubmissionStatus::Failed));
    let (live, mut gone): (Vec<_>, Vec<_>) = were_live.partition(|(_, it)| it.status == SubmissionStatus::Deployed);
    let leaders = [&live, &gone].map(|some| {
        let mut rated = Vec::from_iter(some.iter().filter_map(|&(id, _)| Some((rating(id)?, id))));
        rated.sort_by(|a, b| b.0.total_cmp(&a.0));
        Vec::from_iter(rated.into_iter().take(LEADERS).map(|(_, id)| id))
    });
    let is_leader = |id| leaders.iter().any(|some| some.contains(&id));
    gone.sort_by_key(|(_, entry)| Reverse(entry.created));
    let kept = gone.into_iter().enumerate().filter(|&(index, (id, _))| index < LATEST_GONE || is_leader(id));
    let mut all = Vec::from_iter(live.into_iter().chain(kept.map(|(_, entry)| entry)));
    all.sort_by_key(|(_, entry)| entry.created);
    let mut members = Vec::new();
    for (id, entry) in all {
        let (reliability, is_live) = (board.reliability.of(id), entry.status == SubmissionStatus::Deployed);
        let is_from_an_earlier_release = reliability.attempts > 0 && !reliability.has_answered;
        members.push(Member { id: Arc::from(&**id), is_live, is_leader: is_leader(id), is_from_an_earlier_release });
    }
    members
}

/// Returns the indices of the live members that are shown to be worse than a live leader.
fn clearly_behind(members: &[Member], head_to_head: &HeadToHead, test: PairedTest) -> Vec<usize> {
    let is_worse = |own: &Member, leader: &Member| {
        test.finding(head_to_head.between([&own.id, &leader.id]).result.record) == Finding::Worse
    };
    let leaders = Vec::from_iter(members.iter().filter(|it| it.is_live && it.is_leader));
    let is_behind = |own: &Member| own.is_live && leaders.iter().any(|leader| is_worse(own, leader));
    (0..members.len()).filter(|&index| is_behind(&members[index])).collect()
}

/// Returns the pairs of members that meet, as indices. Their number grows linearly with the number of members.
fn pairs_to_meet(members: &[Member], scores_replies: bool) -> BTreeSet<[usize; 2]> {
    let neighbours = if scores_replies { NEIGHBOURS_BEFORE_A_REWARD_MODEL } else { NEIGHBOURS_BEFORE_A_CHAT_JUDGE };
    let leaders = Vec::from_iter((0..members.len()).filter(|&index| members[index].is_leader));
    let of = |own: usize| {
        let others = (own.saturating_sub(neighbours)..own).chain(leaders.iter().copied());
        others.filter(move |&other| other != own).map(move |other| [own.min(other), own.max(other)])
    };
    let is_worth_it = |indices: &[usize; 2]| {
        let [a, b] = indices.map(|index| &members[index]);
        (scores_replies || a.is_live || b.is_live) && !(a.is_from_an_earlier_release && b.is_from_an_earlier_release)
    };
    (0..members.len()).flat_map(of).filter(is_worth_it).collect()
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::Timestamp;

    use super::*;

    /// Each entry's id is its index in the order of submission, and earlier entries are rated higher.
    fn members_with(statuses: &[SubmissionStatus]) -> Vec<Member> {
        let entry = |(&status, seconds): (&SubmissionStatus, i64)| {
            let create_time = Some(Timestamp { seconds, nanos: 0 });
            let submission = Submission { status: status.into(), create_time, ..Default::default() };
            (seconds.to_string().into(), Box::new(submission.into()))
        };
        members(&statuses.iter().zip(0..).map(entry).collect(), &Board::default(), |id| Some(-id.parse::<f64>().ok()?))
    }

    #[test]
    fn an_incumbent_meets_every_newcomer_and_a_large_field_has_few_pairs() {
        for scores_replies in [false, true] {
            assert_eq!(pairs_to_meet(&members_with(&[SubmissionStatus::Deployed; 6]), scores_replies).len(), 15);
            let pairs = pairs_to_meet(&members_with(&[SubmissionStatus::Deployed; 500]), scores_replies);
            assert!((1..500).all(|newcomer| pairs.contains(&[0, newcomer])) && pairs.len() < 500 * 30);
        }
    }

    #[test]
    fn a_newcomer_meets_the_best_and_the_latest_of_those_that_are_gone() {
        let statuses = [&[SubmissionStatus::TornDown; 20][..], &[SubmissionStatus::Failed, SubmissionStatus::Deployed]];
        let ids = members_with(&statuses.concat()).into_iter().map(|member| member.id.parse::<u32>().unwrap());
        assert!(ids.eq((0..3).chain(12..20).chain([21])));
    }
}
