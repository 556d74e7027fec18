//! A judge's battles on the present conversations: which pairs have met on which, and what the replies were like.
//! A conversation goes by its place in the shuffled set.

use std::collections::HashMap;

use fixedbitset::FixedBitSet;
use gauntlet_stats::{Match, Record};

use crate::store::Summary;

static NONE: FixedBitSet = FixedBitSet::new();
static NO_REPLIES: Replies = Replies { judged: FixedBitSet::new(), cut_off: 0, empty: 0, failed: 0 };

/// What came of one pair's battles.
#[derive(Clone, Copy, Default)]
pub struct Meeting {
    /// The first side's.
    pub record: Record,
    pub identical: u32,
    /// The ties in which the judge went by position.
    pub swayed: u32,
}

#[derive(Clone, Copy)]
pub struct Duel<'a> {
    pub met: &'a FixedBitSet,
    pub meeting: Meeting,
}

/// One entry's replies, each counted once however many battles it stood in.
#[derive(Clone, Default)]
pub struct Replies {
    pub judged: FixedBitSet,
    pub cut_off: u32,
    pub empty: u32,
    pub failed: u32,
}

#[derive(Default)]
struct Entry {
    replies: Replies,
    /// Against each opponent with a later id.
    duels: HashMap<Box<str>, (FixedBitSet, Meeting)>,
}

#[derive(Default)]
pub struct Duels(HashMap<Box<str>, Entry>);

impl Duels {
    pub fn between(&self, [first, second]: [&str; 2]) -> Duel<'_> {
        match self.0.get(first.min(second)).and_then(|entry| entry.duels.get(first.max(second))) {
            Some((met, meeting)) if first < second => Duel { met, meeting: *meeting },
            Some((met, meeting)) => Duel { met, meeting: Meeting { record: meeting.record.mirrored(), ..*meeting } },
            None => Duel { met: &NONE, meeting: Meeting::default() },
        }
    }

    pub fn replies(&self, id: &str) -> &Replies {
        self.0.get(id).map_or(&NO_REPLIES, |entry| &entry.replies)
    }

    pub fn count(&mut self, battle: &Summary, conversation: usize) {
        let (ids, traits) = ([battle.left_id.as_str(), &battle.right_id], battle.traits());
        for (side, failed) in [battle.left_failed, battle.right_failed].into_iter().enumerate() {
            let replies = &mut self.0.entry(ids[side].into()).or_default().replies;
            if !replies.judged.contains(conversation) {
                replies.judged.grow_and_insert(conversation);
                replies.cut_off += u32::from(traits.is_cut_off[side]);
                replies.empty += u32::from(traits.is_empty[side]);
                replies.failed += u32::from(failed);
            }
        }
        let duels = &mut self.0.entry(ids[0].min(ids[1]).into()).or_default().duels;
        let (met, Meeting { record, identical, swayed }) = duels.entry(ids[0].max(ids[1]).into()).or_default();
        let mut played = Match::default();
        battle.winner().filter(|_| !battle.left_out).into_iter().for_each(|winner| played.count(winner));
        met.grow_and_insert(conversation);
        record.add(&if ids[0] < ids[1] { played } else { played.mirrored() });
        *identical += u32::from(traits.are_identical);
        *swayed += u32::from(traits.is_swayed);
    }
}
