//! Fetches entries' answers, has the judge decide between them, and stores the battles.

use std::sync::Arc;
use std::time::SystemTime;

use futures::future::{join_all, try_join_all};
use gauntlet_proto::v1::*;
use gauntlet_requests::sampled::Sampled;
use tonic::Status;

use crate::judge::{Judge, Ruling};
use crate::schedule::{Contestant, ReplySource};
use crate::store::{ReplyFlags, outcome, unavailable};
use crate::{Shared, excerpt};

/// A battle whose two replies have been fetched, and that is not yet judged.
pub struct PendingBattle {
    /// The conversation's index in the shuffled set.
    pub conversation: usize,
    pub sides: [BattleSide; 2],
    /// Whether each reply has already been used in a battle.
    pub is_reused: [bool; 2],
}

pub struct Judging {
    pub shared: Arc<Shared>,
    pub judge: Arc<Judge>,
    pub conversations: Arc<[Sampled]>,
}

impl Judging {
    /// Returns an entry's replies to the conversations at `indices`, scored if the judge is a reward model. An error
    /// here is the platform's fault, and does not count against the entry.
    pub async fn replies(&self, entry: &Contestant, indices: &[usize]) -> Result<Vec<(usize, BattleSide)>, Status> {
        let (asked, submission_id) = (indices.iter().map(|&index| &self.conversations[index]), entry.id.to_string());
        let (mut intake, ids) = (self.shared.intake.clone(), Vec::from_iter(asked.clone().map(|it| it.id.clone())));
        let answers = if matches!(entry.source, ReplySource::Stored(_)) {
            let request = ListAnswersRequest { submission_id, conversation_ids: ids.clone(), ..Default::default() };
            intake.list_answers(request).await?.into_inner().answers
        } else {
            let request =
                AnswerConversationsRequest { submission_id, conversations: asked.map(|it| it.chat.clone()).collect() };
            intake.answer_conversations(request).await?.into_inner().answers
        };
        let side = |Answer { submission_id, conversation_id, reply, error, finish_reason, .. }| {
            let index = indices[ids.iter().position(|id| *id == conversation_id)?];
            Some((index, BattleSide { submission_id, reply, error, finish_reason, ..BattleSide::default() }))
        };
        let mut sides = Vec::from_iter(answers.into_iter().filter_map(side));
        if sides.is_empty() {
            return Err(Status::unavailable(format!("{} can no longer answer", entry.id)));
        }
        if self.judge.scores_replies() {
            self.score(&entry.id, &ids, &mut sides).await?;
        }
        Ok(sides)
    }

    async fn score(
        &self,
        id: &str,
        conversation_ids: &[String],
        sides: &mut [(usize, BattleSide)],
    ) -> Result<(), Status> {
        let (store, judge) = (&self.shared.store, &self.judge);
        let mut scores = store.scores(&judge.name, id, conversation_ids).await.map_err(unavailable)?;
        let mut asked = Vec::new();
        for (index, side) in sides.iter().filter(|(_, side)| !side.reply.is_empty()) {
            let (Sampled { id, chat, .. }, reply) = (&self.conversations[*index], side.reply.as_str());
            if !scores.contains_key(id) {
                asked.push(async move { judge.score(chat, [reply]).await.map(|[score]| (id.clone(), score)) });
            }
        }
        let new = try_join_all(asked).await?;
        store.add_scores(&judge.name, id, &new).await.map_err(unavailable)?;
        scores.extend(new);
        sides.iter_mut().for_each(|(index, side)| side.score = scores.get(&self.conversations[*index].id).copied());
        Ok(())
    }

    /// Judges the battles and stores those that were decided. If any failed, it then returns the first error.
    pub async fn hold(&self, pairings: Vec<PendingBattle>) -> Result<(), Status> {
        let mut asked = Vec::new();
        pairings.into_iter().for_each(|pairing| asked.push(self.decide(pairing)));
        let (mut battles, mut result) = (Vec::new(), Ok(()));
        for decided in join_all(asked).await {
            result = result.and(decided.map(|battle| battles.push(battle)));
        }
        self.shared.store.add_judged(&battles).await.map_err(unavailable).and(result)
    }

    async fn decide(&self, pairing: PendingBattle) -> Result<(Battle, ReplyFlags), Status> {
        let PendingBattle { conversation, mut sides, mut is_reused } = pairing;
        let Sampled { id: conversation_id, place, chat } = &self.conversations[conversation];
        let [first, second] = sides.each_ref().map(|side| side.submission_id.as_str());
        // The id is deterministic, so a battle that two copies of the service both judge is recorded once.
        let id = blake3::hash(
            format!("{conversation_id} {} {} {}", first.min(second), first.max(second), self.judge.name).as_bytes(),
        );
        if (id.as_bytes()[0] % 2 == 1) == (first < second) {
            sides.reverse();
            is_reused.reverse();
        }
        let [left, right] = &sides;
        let by_rule = match (left.reply.is_empty(), right.reply.is_empty()) {
            (true, true) => Some(Outcome::BothBad),
            (true, false) => Some(Outcome::Right),
            (false, true) => Some(Outcome::Left),
            (false, false) => (left.reply == right.reply).then_some(Outcome::Tie),
        };
        let Ruling { winner, is_position_biased } = match left.score.zip(right.score) {
            _ if by_rule.is_some() => Ruling::default(),
            Some((left, right)) => Ruling::by_score(left, right),
            None => self.judge.decide(chat, [&left.reply, &right.reply]).await?,
        };
        let outcome = by_rule.or(winner.map(outcome));
        let [left, right] = sides.map(Some);
        let battle = Battle {
            id: id.to_string(),
            time: Some(SystemTime::now().into()),
            judge: self.judge.name.clone(),
            conversation: *place,
            conversation_id: conversation_id.clone(),
            last_turn: excerpt::last_turn(chat),
            left,
            right,
            outcome: outcome.unwrap_or(Outcome::Tie).into(),
            left_out: if outcome.is_none() { "the judge's answer was no verdict" } else { "" }.into(),
            ..Battle::default()
        };
        let flags = ReplyFlags { is_reused, is_position_biased, ..ReplyFlags::of(&battle) };
        Ok((battle, flags))
    }
}
