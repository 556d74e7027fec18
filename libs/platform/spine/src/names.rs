//! What the services agree on about stable names.

use std::time::Duration;

use gauntlet_proto::v1::StableName;

/// A gateway uses what it has learnt of a name for this long, and a change returns only once this long has passed.
pub const FRESH_FOR: Duration = Duration::from_millis(200);

/// No stable name ends in `_v<N>`, so the two can be told apart with no lookup.
pub fn is_submission_id(text: &str) -> bool {
    let number = text.rsplit_once("_v").map_or("", |(_, number)| number);
    !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())
}

/// The challenger that a user gets, if they fall within the name's share. A larger share only adds users.
pub fn assigned<'a>(name: &'a StableName, user: &[u8]) -> Option<&'a str> {
    let place = (hash(&name.id, "", user) >> 11) as f64 / (1_u64 << 53) as f64;
    challenger_of(name, user).filter(|_| place < name.share())
}

/// The challenger that a user meets, by rendezvous hashing. When one comes or goes, only its own users move.
pub fn challenger_of<'a>(name: &'a StableName, user: &[u8]) -> Option<&'a str> {
    name.serving().max_by_key(|challenger| hash(&name.id, challenger, user))
}

fn hash(name: &str, challenger: &str, user: &[u8]) -> u64 {
    let hash = blake3::hash(&[name.as_bytes(), challenger.as_bytes(), user].join(&0));
    u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
}

#[cfg(test)]
mod tests {
    use gauntlet_proto::v1::Challenger;

    use super::*;

    #[test]
    fn users_get_their_share_and_move_only_to_what_is_new() {
        let served = |share: f64, ids: &[&str]| {
            let challenger =
                |id: &&str| Challenger { submission_id: (*id).into(), waiting_for: id.matches('?').collect() };
            let challengers = ids.iter().map(challenger).collect();
            let name =
                StableName { id: "chat".into(), challenger_share: Some(share), challengers, ..Default::default() };
            Vec::from_iter(
                (0..10_000_u32).map(|user| assigned(&name, &user.to_le_bytes()).unwrap_or("champion").to_owned()),
            )
        };
        let (before, wider, with_another) = (served(0.1, &["a", "?"]), served(0.2, &["a"]), served(0.1, &["b", "a"]));
        let count = |all: &[String], id: &str| all.iter().filter(|it| *it == id).count();
        assert!((900..1100).contains(&count(&before, "a")) && (430..570).contains(&count(&with_another, "b")));
        assert!(before.iter().zip(&wider).all(|(then, now)| then == now || now == "a"));
        assert!(before.iter().zip(&with_another).all(|(then, now)| then == now || [then, now] == ["a", "b"]));
        assert_eq!([count(&served(0.0, &["a"]), "a"), count(&served(1.0, &["a"]), "a")], [0, 10_000]);
    }
}
