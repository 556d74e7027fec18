//! How often each entry's battles on a board failed, and whether it is paused for that.

use std::collections::HashMap;

use gauntlet_stats::Voter;

use crate::store::Summary;

const FAILURES_BEFORE_PAUSE: usize = 5;
const PAUSE_MILLIS: i64 = 10 * 60 * 1000;

/// How often an entry's battles failed or were left out of the ratings.
#[derive(Clone, Copy, Default)]
pub struct Reliability {
    pub attempts: u32,
    pub failures: u32,
    pub left_out: u32,
    /// Whether any of its battles used stored answers.
    pub has_answered: bool,
}

/// An entry's failures since its last reply.
#[derive(Default)]
struct Streak {
    length: usize,
    /// Whose battles those were. A voter counts once, or one with a prompt that breaks an entry could keep it paused.
    failed_for: [Option<Voter>; FAILURES_BEFORE_PAUSE],
    last_failed_at: i64,
}

impl Streak {
    fn extend(&mut self, battle: &Summary) {
        let voter = battle.voter();
        if voter.is_none() || !self.failed_for.contains(&voter) {
            self.failed_for[self.length % FAILURES_BEFORE_PAUSE] = voter;
            (self.length, self.last_failed_at) = (self.length + 1, battle.created_at);
        }
    }
}

#[derive(Default)]
pub struct Reliabilities {
    counts: HashMap<Box<str>, Reliability>,
    /// These are kept apart from the counts, since few entries have one.
    streaks: HashMap<Box<str>, Streak>,
}

impl Reliabilities {
    pub fn of(&self, id: &str) -> Reliability {
        self.counts.get(id).copied().unwrap_or_default()
    }

    /// When a pause ends, one more failure starts the next.
    pub fn is_paused(&self, id: &str, now: i64) -> bool {
        let streak = self.streaks.get(id);
        streak.is_some_and(|it| it.length >= FAILURES_BEFORE_PAUSE && now < it.last_failed_at + PAUSE_MILLIS)
    }

    pub fn count_attempt(&mut self, battle: &Summary) {
        // Only people wait for a reply, so only their board pauses an entry. A conversation that breaks both sides is
        // excused: it says little about either, and an attacker could send it to pause every entry.
        let is_excused = !battle.judge.is_empty() || battle.left_out || battle.left_failed && battle.right_failed;
        for (id, failed) in [(&battle.left_id, battle.left_failed), (&battle.right_id, battle.right_failed)] {
            self.update(id, |reliability| {
                reliability.attempts += 1;
                reliability.failures += u32::from(failed);
                reliability.has_answered |= !battle.conversation_id.is_empty();
            });
            if !failed {
                self.streaks.remove(id.as_str());
            } else if !is_excused {
                self.streaks.entry(id.as_str().into()).or_default().extend(battle);
            }
        }
    }

    pub fn count_left_out(&mut self, battle: &Summary) {
        for id in battle.sides() {
            self.update(id, |reliability| reliability.left_out += 1);
        }
    }

    fn update(&mut self, id: &str, change: impl FnOnce(&mut Reliability)) {
        match self.counts.get_mut(id) {
            Some(reliability) => change(reliability),
            None => change(self.counts.entry(id.into()).or_default()),
        }
    }
}
