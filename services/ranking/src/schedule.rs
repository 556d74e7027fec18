//! Works out the conversations on which a pair still has to be judged. It is a pure function of the battles so far.
//!
//! All pairs take the conversations in the same order, so one reply by an entry serves against all its opponents.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use gauntlet_stats::{Finding, PairedTest};

use crate::head_to_head::HeadToHead;

/// Where an entry's replies come from.
#[derive(Clone)]
pub enum ReplySource {
    /// The entry generates any reply that is not stored yet.
    Generated,
    /// The entry will generate replies once it is live and has been timed.
    NotReady,
    /// The entry is retired or clearly behind, and has stored answers for only these conversations.
    Stored(Arc<FixedBitSet>),
}

#[derive(Clone)]
pub struct Contestant {
    pub id: Arc<str>,
    pub source: ReplySource,
}

#[derive(Clone)]
pub struct Pair {
    pub sides: [Contestant; 2],
    /// How many comparisons share the test's error rate, by a Bonferroni correction.
    pub family: usize,
}

impl Pair {
    pub fn ids(&self) -> [&str; 2] {
        self.sides.each_ref().map(|side| &*side.id)
    }
}

#[derive(Clone, Copy)]
pub struct Schedule {
    pub conversations: usize,
    /// The most battles that one pair may have.
    pub battles: usize,
    pub margin: f64,
    /// Whether a pair stops once its comparison is settled.
    pub stops_early: bool,
    /// Whether the judge scores each reply separately, so that a battle between two scored replies is free.
    pub scores_replies: bool,
}

impl Schedule {
    /// Returns an upper bound on the battles that are still needed to settle the pair's comparison.
    pub fn needed(&self, pair: &Pair, head_to_head: &HeadToHead) -> usize {
        if self.is_settled(pair, head_to_head) { 0 } else { self.unmet(pair, head_to_head, |_| true).count() }
    }

    /// Returns the conversations on which the pair is due to meet, in order. A settled pair still meets wherever the
    /// battle is free, since that narrows its interval.
    pub fn due<'a>(&self, pair: &'a Pair, head_to_head: &'a HeadToHead) -> impl Iterator<Item = usize> + use<'a> {
        let is_open = !self.stops_early || !self.is_settled(pair, head_to_head);
        let (judged, scores_replies) = (pair.ids().map(|id| &head_to_head.replies(id).judged), self.scores_replies);
        self.unmet(pair, head_to_head, move |index| {
            is_open || scores_replies && judged.iter().all(|it| it.contains(index))
        })
    }

    fn is_settled(&self, pair: &Pair, head_to_head: &HeadToHead) -> bool {
        let (history, test) =
            (head_to_head.between(pair.ids()), PairedTest { family: pair.family, margin: self.margin });
        history.met.count_ones(..) >= self.battles || test.finding(history.result.record) != Finding::Undecided
    }

    fn unmet<'a, F>(
        &self,
        pair: &'a Pair,
        head_to_head: &'a HeadToHead,
        is_wanted: F,
    ) -> impl Iterator<Item = usize> + use<'a, F>
    where
        F: Fn(usize) -> bool,
    {
        let met = head_to_head.between(pair.ids()).met;
        let has =
            |side: &Contestant, index| !matches!(&side.source, ReplySource::Stored(stored) if !stored.contains(index));
        let is_due = move |&index: &usize| {
            !met.contains(index) && is_wanted(index) && pair.sides.iter().all(|it| has(it, index))
        };
        (0..self.conversations).filter(is_due).take(self.battles.saturating_sub(met.count_ones(..)))
    }
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::Outcome;
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::store::Summary;

    const SCHEDULE: Schedule =
        Schedule { conversations: 60, battles: 40, margin: 0.05, stops_early: true, scores_replies: true };

    fn pair(ids: [&str; 2]) -> Pair {
        Pair { sides: ids.map(|id| Contestant { id: id.into(), source: ReplySource::Generated }), family: 1 }
    }

    /// Holds the pair's battles one by one, and returns their conversations.
    fn play(
        schedule: Schedule,
        pair: &Pair,
        head_to_head: &mut HeadToHead,
        mut outcome: impl FnMut() -> Outcome,
    ) -> Vec<usize> {
        let next = || {
            let (index, [left_id, right_id]) = (schedule.due(pair, head_to_head).next()?, pair.ids().map(String::from));
            head_to_head.count(&Summary { left_id, right_id, outcome: outcome().into(), ..Summary::default() }, index);
            Some(index)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn no_conversation_is_repeated_and_no_pair_has_more_battles_than_were_said_to_remain() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..200 {
            let (conversations, battles) = (random.random_range(0..50), random.random_range(0..50));
            let (schedule, mut head_to_head) = (Schedule { conversations, battles, ..SCHEDULE }, HeadToHead::default());
            let (chance, pair) = (random.random(), pair(["b", "a"]));
            assert_eq!(schedule.needed(&pair, &head_to_head), conversations.min(battles));
            let outcome = || if random.random_bool(chance) { Outcome::Left } else { Outcome::Right };
            let met = play(schedule, &pair, &mut head_to_head, outcome);
            assert!(met.iter().copied().eq(0..met.len()) && met.len() <= conversations.min(battles));
            assert_eq!(schedule.needed(&pair, &head_to_head), 0);
        }
    }

    #[test]
    fn a_settled_pair_stops_and_goes_on_only_where_both_replies_are_scored() {
        let mut head_to_head = HeadToHead::default();
        assert_eq!(play(SCHEDULE, &pair(["a", "b"]), &mut head_to_head, || Outcome::Left).len(), 8);
        assert_eq!(play(SCHEDULE, &pair(["a", "c"]), &mut head_to_head, || Outcome::Tie).len(), 40);
        assert_eq!(SCHEDULE.due(&pair(["a", "b"]), &head_to_head).count(), 0);
        play(Schedule { battles: 20, ..SCHEDULE }, &pair(["b", "d"]), &mut head_to_head, || Outcome::Tie);
        assert!(SCHEDULE.due(&pair(["a", "b"]), &head_to_head).eq(8..20));
        assert_eq!(Schedule { scores_replies: false, ..SCHEDULE }.due(&pair(["a", "b"]), &head_to_head).count(), 0);
        assert!(Schedule { stops_early: false, ..SCHEDULE }.due(&pair(["a", "b"]), &head_to_head).eq(8..40));
    }

    #[test]
    fn an_entry_that_is_gone_meets_others_on_what_it_had_answered() {
        let mut pair = pair(["gone", "new"]);
        pair.sides[0].source = ReplySource::Stored(Arc::new([2, 7, 55].into_iter().collect()));
        assert_eq!(play(SCHEDULE, &pair, &mut HeadToHead::default(), || Outcome::Tie), [2, 7, 55]);
    }
}
