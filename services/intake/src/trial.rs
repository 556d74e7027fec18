//! Renders a sample through a repo's chat template, in a child process.
//!
//! A rendering that is past its time cannot be stopped, and one that nests values deeply enough overflows its
//! stack. Only the end of a process cleans up after either, and intake's serves every submission.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use gauntlet_chat::conversations;
use gauntlet_prompt::{Conversation, Overflow, PassageTokenizer, Style, Tokenizer};

use crate::StageError;

const CHAT: &str = "--try-chat-template";
const REWARD: &str = "--try-reward-template";
/// How a stack overflow, or memory that is refused, ends a process.
const SIGABRT: i32 = 6;

pub fn sample_conversation() -> Result<Conversation, StageError> {
    Ok(conversations::from_request(conversations::built_in().swap_remove(1))?)
}

/// The chat model's input for the sample.
pub fn as_chat_model(folder: &Path, max_input_tokens: usize) -> Result<String, StageError> {
    in_child(CHAT, folder, max_input_tokens)
}

pub fn as_reward_model(folder: &Path, context: usize) -> Result<(), StageError> {
    in_child(REWARD, folder, context).map(drop)
}

fn in_child(role: &str, folder: &Path, tokens: usize) -> Result<String, StageError> {
    let run =
        |program| Command::new(program).arg(role).arg(folder).arg(tokens.to_string()).stdin(Stdio::null()).output();
    let failed = |cause: String| StageError::Platform(format!("cannot try the chat template: {cause}"));
    let output = std::env::current_exe().and_then(run).map_err(|error| failed(error.to_string()))?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    match (output.status.code(), output.status.signal()) {
        (Some(0), _) => Ok(text),
        (Some(1), _) => Err(StageError::Submission(text)),
        (Some(101), _) | (_, Some(SIGABRT)) => {
            Err(StageError::Submission("the model's chat template crashed, or ran out of stack or memory".into()))
        }
        _ => Err(failed(output.status.to_string())),
    }
}

/// A program that validates models calls this first. If it is the child, this does the child's work.
pub fn run_if_child() -> Option<ExitCode> {
    let [role, folder, tokens]: [OsString; 3] = Vec::from_iter(std::env::args_os().skip(1)).try_into().ok()?;
    let (folder, tokens) = (Path::new(&folder), tokens.to_str()?.parse().ok()?);
    let render = |sample: Conversation| match role == CHAT {
        true => {
            Ok(Style::ChatTemplate.render(&Tokenizer::load(folder)?, &sample, tokens, Overflow::Cut { step: 1 })?.text)
        }
        false => Ok(PassageTokenizer::load(folder, tokens, true)?
            .replies(&sample.turns, &["Hello".into()])
            .map(|_| String::new())?),
    };
    let (text, code) = match (role == CHAT || role == REWARD).then(|| sample_conversation().and_then(render))? {
        Ok(text) => (text, ExitCode::SUCCESS),
        Err(error) => (error.to_string(), ExitCode::FAILURE),
    };
    Some(write!(std::io::stdout(), "{text}").map_or(ExitCode::from(2), |()| code))
}
