//! Sums up a judge's battles on the current set of conversations: which pairs have met on which conversations, and how
//! many replies were faulty. A conversation is identified by its index in the shuffled set.

use std::collections::HashMap;

use fixedbitset::FixedBitSet;
use gauntlet_stats::{Evidence, Meeting, Record};

use crate::store::Summary;

static NONE: FixedBitSet = FixedBitSet::new();
static NO_REPLIES: ReplyCounts = ReplyCounts { judged: FixedBitSet::new(), cut_off: 0, empty: 0, failed: 0 };

/// The outcome of one pair's battles.
#[derive(Clone, Copy, Default)]
pub struct PairResult {
    /// The wins, losses and ties of the pair's first entry.
    pub record: Record,
    /// On people's board, the same results with each voter counted once.
    pub by_voter: Option<Evidence>,
    pub identical: u32,
    /// The number of ties in which the judge picked the same position in both orders.
    pub position_biased: u32,
}

impl PairResult {
    pub fn of(meeting: &Meeting) -> Self {
        Self { record: meeting.record, by_voter: Some(meeting.evidence), ..Self::default() }
    }

    pub fn evidence(&self) -> Evidence {
        self.by_voter.unwrap_or_else(|| self.record.into())
    }
}

#[derive(Clone, Copy)]
pub struct PairHistory<'a> {
    /// The conversations on which the pair has had a battle.
    pub met: &'a FixedBitSet,
    pub result: PairResult,
}

/// Counts one entry's replies. Each counts once, however many battles it was used in.
#[derive(Clone, Default)]
pub struct ReplyCounts {
    pub judged: FixedBitSet,
    pub cut_off: u32,
    pub empty: u32,
    pub failed: u32,
}

#[derive(Default)]
struct EntryResults {
    replies: ReplyCounts,
    /// Each pair is stored once, under the entry whose id sorts first.
    opponents: HashMap<Box<str>, (FixedBitSet, PairResult)>,
}

#[derive(Default)]
pub struct HeadToHead(HashMap<Box<str>, EntryResults>);

impl HeadToHead {
    pub fn between(&self, [first, second]: [&str; 2]) -> PairHistory<'_> {
        match self.0.get(first.min(second)).and_then(|entry| entry.opponents.get(first.max(second))) {
            Some((met, result)) if first < second => PairHistory { met, result: *result },
            Some((met, result)) => {
                PairHistory { met, result: PairResult { record: result.record.mirrored(), ..*result } }
            }
            None => PairHistory { met: &NONE, result: PairResult::default() },
        }
    }

    pub fn replies(&self, id: &str) -> &ReplyCounts {
        self.0.get(id).map_or(&NO_REPLIES, |entry| &entry.replies)
    }

    pub fn count(&mut self, battle: &Summary, conversation: usize) {
        let (ids, flags) = ([battle.left_id.as_str(), &battle.right_id], battle.flags());
        for (side, failed) in [battle.left_failed, battle.right_failed].into_iter().enumerate() {
            let replies = &mut self.0.entry(ids[side].into()).or_default().replies;
            if !replies.judged.contains(conversation) {
                replies.judged.grow_and_insert(conversation);
                replies.cut_off += u32::from(flags.is_cut_off[side]);
                replies.empty += u32::from(flags.is_empty[side]);
                replies.failed += u32::from(failed);
            }
        }
        let opponents = &mut self.0.entry(ids[0].min(ids[1]).into()).or_default().opponents;
        let (met, PairResult { record, identical, position_biased, .. }) =
            opponents.entry(ids[0].max(ids[1]).into()).or_default();
        let played = Record::from_iter(battle.winner().filter(|_| !battle.left_out));
        met.grow_and_insert(conversation);
        *record += if ids[0] < ids[1] { played } else { played.mirrored() };
        *identical += u32::from(flags.are_identical);
        *position_biased += u32::from(flags.is_position_biased);
    }
}
