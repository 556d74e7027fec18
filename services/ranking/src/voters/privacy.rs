//! What each caller may see of a battle.

use gauntlet_proto::person;
use gauntlet_proto::v1::{Battle, BattleSide, Role, Voter};
use gauntlet_spine::caller::Caller;

use crate::Shared;

/// Replies and errors go too, since they may repeat what the user wrote.
pub fn without_text(battle: Battle) -> Battle {
    let side = |BattleSide { submission_id, developer, error, finish_reason, .. }| {
        let error = if error.is_empty() { error } else { "it failed".into() };
        BattleSide { submission_id, developer, error, finish_reason, ..BattleSide::default() }
    };
    let (left, right) = (battle.left.map(side), battle.right.map(side));
    Battle { last_turn: None, chat: None, feedback: String::new(), left, right, ..battle }
}

/// A user's text is for admins and the sides' developers, and their id is for admins alone.
pub fn as_shown(shared: &Shared, caller: &Caller, mut battle: Battle) -> Battle {
    if battle.left_out.is_empty() && shared.ledger.voids().cover_battle(&battle) {
        battle.left_out = "an admin has voided its voter's votes".into();
    }
    let Some(name) = caller.developer.as_deref().map(person).filter(|_| battle.judge.is_empty()) else { return battle };
    let developers =
        battle.sides().map(|side| shared.roster.read(|all| Some(all.get(&*side.submission_id)?.developer.clone())));
    battle.voter = battle.voter.map(|voter| Voter { id: voter.id, ..Voter::default() });
    let may_own = caller.key.as_ref().is_some_and(|key| key.role() == Role::Developer);
    match may_own && developers.iter().flatten().any(|developer| **developer == name) {
        true => battle,
        false => Battle { withheld: true, ..without_text(battle) },
    }
}
