//! Pairs of replies with people's votes on them, against which a judge is checked or from which one is trained.

use foldhash::HashMap;
use gauntlet_chat::Invalid;
use gauntlet_proto::v1::{ChatRequest, CheckJudgeRequest, JudgeCheck};
use gauntlet_stats::{Agreement, Winner};
use prost::Message as _;

use crate::conversation::{Message, conversation, messages, transcript};
use crate::replies::Replies;
use crate::rows::{self, Field, Row};
use crate::{Files, winner};

/// Each pair once, with its votes summed. Ties are left out, since they prefer neither reply.
pub fn read_pairs(files: Files) -> Result<Vec<CheckJudgeRequest>, Invalid> {
    let (replies, mut pairs, mut places) = (Replies::new(files.pairs)?, Vec::new(), HashMap::default());
    rows::each(files.votes, &[&[Field::Winner], &[Field::Chosen, Field::Rejected]], |row| {
        let is_choice = !row.has(Field::Winner) && (row.has(Field::Chosen) || row.has(Field::Rejected));
        let (winner, (chat, [left_reply, right_reply])) = match is_choice {
            true => (Winner::Left, choice(row)?),
            false => match (winner(row)?, replies.of(row)?) {
                (Winner::Tie, _) => return Ok(()),
                (winner, texts) => {
                    let both = [Field::LeftReply, Field::RightReply].map(|field| texts[field].to_owned());
                    (winner, (conversation(texts, Vec::new())?, both))
                }
            },
        };
        let pair = CheckJudgeRequest { conversation: Some(chat), left_reply, right_reply, ..Default::default() };
        let place = *places.entry(pair.encode_to_vec()).or_insert_with(|| {
            pairs.push(pair);
            pairs.len() - 1
        });
        *(if winner == Winner::Left { &mut pairs[place].left_votes } else { &mut pairs[place].right_votes }) += 1;
        Ok(())
    })?;
    if pairs.is_empty() {
        return Err(Invalid(format!("{}: it holds no vote that prefers one reply", files.votes.display())));
    }
    Ok(pairs)
}

/// How far a judge agreed with some such pairs.
pub fn figures(agreement: &Agreement) -> JudgeCheck {
    JudgeCheck {
        num_pairs: agreement.pairs,
        num_votes: agreement.votes(),
        agreement: agreement.of_judge().share,
        standard_error: agreement.of_judge().standard_error,
        longer_wins: agreement.of_longer_wins(),
        picks_longer: agreement.picks_longer(),
        chance: Agreement::CHANCE,
        validated: agreement.is_validated(),
        ..JudgeCheck::default()
    }
}

/// A row with a `chosen` and a `rejected` reply. Each is a text, or a list of messages that ends with the reply.
fn choice(row: &Row) -> Result<(ChatRequest, [String; 2]), String> {
    let split = |field: Field| -> Result<(Vec<Message>, String), String> {
        if !row.has(field) {
            return Err(format!("{}: is missing", field.names()));
        }
        let mut earlier = messages(row, field)?.unwrap_or_else(|| transcript(&row[field]));
        let reply = earlier.pop().map_or_else(|| row[field].to_owned(), |last| last.content.trim().to_owned());
        Ok((earlier, reply))
    };
    let ((earlier, chosen), (other, rejected)) = (split(Field::Chosen)?, split(Field::Rejected)?);
    if earlier != other {
        return Err("chosen and rejected: they differ before their last message".into());
    }
    if chosen.is_empty() && rejected.is_empty() {
        return Err("chosen and rejected: both are empty".into());
    }
    Ok((conversation(row, earlier)?, [chosen, rejected]))
}
