//! The id of a reply on which a product may report signals. It says whose reply it is, so no reply needs a record of
//! its own: 16 hexadecimal digits for its [`Exposure`], 8 for its time, and 8 random ones.

use gauntlet_proto::v1::Exposure;

use crate::now_millis;

/// The limit on a product's id for its user.
pub const MAX_USER_BYTES: usize = 256;

pub fn exposure(name: &str, submission_id: &str, key_name: String, user: &str) -> Exposure {
    let hash = blake3::hash([name, submission_id, &key_name, user].join("\0").as_bytes());
    let (id, [name, submission_id, user]) = (hash.to_hex()[..16].into(), [name, submission_id, user].map(String::from));
    Exposure { id, name, submission_id, key_name, user, ..Exposure::default() }
}

pub fn new(exposure: &Exposure) -> String {
    format!("{}{:08x}{:08x}", exposure.id, now_millis() / 1000, rand::random::<u32>())
}

pub struct ReplyId {
    pub digits: String,
    pub exposure_id: String,
    pub made_at_millis: i64,
}

impl ReplyId {
    /// Also reads an id that has a prefix, such as `chatcmpl-`.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.rsplit('-').next().filter(|digits| digits.len() == 32)?;
        let number = u128::from_str_radix(digits, 16).ok()?;
        let (exposure_id, seconds) = (format!("{:016x}", number >> 64), (number >> 32) as u32);
        Some(Self { digits: format!("{number:032x}"), exposure_id, made_at_millis: i64::from(seconds) * 1000 })
    }
}
