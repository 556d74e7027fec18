//! What intake and the gateways agree on about stable names.

use std::time::Duration;

/// A gateway uses what it has learnt of a name for this long, and a change returns only once this long has passed.
pub const FRESH_FOR: Duration = Duration::from_millis(200);

/// No stable name ends in `_v<N>`, so the two can be told apart with no lookup.
pub fn is_submission_id(text: &str) -> bool {
    let number = text.rsplit_once("_v").map_or("", |(_, number)| number);
    !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())
}
