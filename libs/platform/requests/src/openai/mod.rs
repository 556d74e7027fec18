//! Reads the bodies of OpenAI's requests.

mod fields;
pub mod messages;

pub use fields::BodyFields;
