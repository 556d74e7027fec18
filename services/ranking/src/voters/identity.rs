//! Who a vote is from, and whether it may count.

use gauntlet_proto::is_same_person;
use gauntlet_proto::v1::{Battle, Role, Voter};
use gauntlet_requests::{Invalid, max_bytes};
use gauntlet_spine::caller::Caller;
use gauntlet_spine::reply_id::MAX_USER_BYTES;
use tonic::Status;

use crate::store::Store;

const OWN_ENTRY: &str = "a side is the voter's own";

/// Returns `None` if nothing is known of the voter, as on a platform with no keys.
pub fn voter(store: &Store, caller: &Caller, user: &str) -> Result<Option<Voter>, Invalid> {
    max_bytes("user", user.len(), MAX_USER_BYTES)?;
    let key = caller.key.clone().unwrap_or_default();
    // A developer has a stake in the ratings, and could make up any number of users.
    let id = store.pseudonym(&caller.key_name(), if key.role() == Role::Developer { "" } else { user });
    let voter = Voter { id, key_id: key.id, key_name: key.name, user: user.into() };
    Ok((caller.key.is_some() || !user.is_empty()).then_some(voter))
}

/// Records the voter, and leaves the battle out of the ratings if a side is theirs.
pub fn attribute(mut battle: Battle, voter: Option<Voter>) -> Battle {
    let name = voter.as_ref().map(|voter| voter.key_name.as_str()).filter(|name| !name.is_empty());
    if name.is_some_and(|name| battle.sides().iter().any(|side| is_same_person(&side.developer, name))) {
        battle.left_out = OWN_ENTRY.into();
    }
    Battle { voter, ..battle }
}

/// Returns who a vote is from. Only the one to whom a battle was shown may decide it, and need not be named again.
pub fn of_vote(shown_to: Option<&Voter>, voter: Option<&Voter>) -> Result<Option<Voter>, Status> {
    let Some((shown_to, voter)) = shown_to.zip(voter) else { return Ok(voter.or(shown_to).cloned()) };
    if !is_same_person(&shown_to.key_name, &voter.key_name) {
        Err(Status::permission_denied("battle_id: a key with another name asked for this battle"))
    } else if shown_to.user.is_empty() {
        Ok(Some(voter.clone()))
    } else if voter.user.is_empty() || voter.user == shown_to.user {
        Ok(Some(Voter { key_id: voter.key_id.clone(), ..shown_to.clone() }))
    } else {
        Err(Status::invalid_argument("user: the battle was made for another user"))
    }
}
