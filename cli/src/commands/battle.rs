//! `gauntlet battle` and `vote`: blind battles in a terminal.

use clap::ValueEnum;
use gauntlet_proto::json;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Channel;
use tonic::Code;

use super::chat::{PersonaArgs, Typed};
use super::server::{ServerArgs, api_key};
use crate::view::{self, Output};

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    #[value(alias = "l")]
    Left,
    #[value(alias = "r")]
    Right,
    #[value(alias = "t")]
    Tie,
    #[value(aliases = ["b", "bad", "both_bad"])]
    BothBad,
}

/// With neither a key nor a user, each vote would count as another person's.
const KEYLESS_USER: &str = "local";

#[derive(clap::Args)]
pub struct BattleArgs {
    /// The message for a single battle. Without it, standard input alternates between a message and a vote
    message: Option<String>,
    /// Have this stable name's champion meet one of its challengers [default: any two live submissions]
    #[arg(long = "for", value_name = "NAME")]
    name: Option<String>,
    /// Who votes, where several people share a key. All the votes of one voter count as one
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    persona: PersonaArgs,
}

pub async fn battle(
    BattleArgs { mut message, name, user, server, persona }: BattleArgs,
    out: Output,
) -> anyhow::Result<()> {
    let (mut chat, mut typed, is_single) = (persona.into_request()?, Typed::new(), message.is_some());
    let (name, user) = (
        name.unwrap_or_default(),
        user.or_else(|| api_key().is_none().then(|| KEYLESS_USER.into())).unwrap_or_default(),
    );
    let converse = async |gateway: &Channel| {
        while let Some(message) = if is_single { message.take() } else { typed.line("> ").await? } {
            chat.chat_history.push(Turn { sender: chat.user_name.clone(), message });
            let request =
                CreateBattleRequest { conversation: Some(chat.clone()), name: name.clone(), user: user.clone() };
            let blind = match gateway.ranking().create_battle(request).await {
                // In a script the next line would be the vote, so only an interactive session can continue.
                Err(status) if status.code() == Code::Aborted && !is_single && Typed::is_by_a_person() => {
                    eprintln!("{}", status.message());
                    chat.chat_history.pop();
                    continue;
                }
                answer => answer?.into_inner(),
            };
            out.print(|| json::to_value(&blind), || view::battle::blind(&blind))?;
            let Some((choice, feedback)) = read_vote(&mut typed).await? else {
                eprintln!("No vote was cast. To cast one later: gauntlet vote {} CHOICE", blind.id);
                break;
            };
            let decided = cast(gateway, blind.id, choice, feedback, out).await?;
            let message = if decided == Outcome::Right { blind.right_reply } else { blind.left_reply };
            chat.chat_history.push(Turn { sender: chat.bot_name.clone(), message });
        }
        Ok(())
    };
    server.call(converse).await
}

async fn read_vote(typed: &mut Typed) -> anyhow::Result<Option<(Choice, String)>> {
    while let Some(line) = typed.line("left, right, tie or bad, then any feedback: ").await? {
        let line = line.trim().replacen("both bad", "bad", usize::from(line.trim().starts_with("both bad")));
        let (word, feedback) = line.split_once([' ', ',', ':']).unwrap_or((&line, ""));
        match Choice::from_str(word, true) {
            Ok(choice) => return Ok(Some((choice, feedback.into()))),
            Err(_) => anyhow::ensure!(Typed::is_by_a_person(), "the vote {word:?} is not left, right, tie or bad"),
        }
    }
    Ok(None)
}

#[derive(clap::Args)]
pub struct VoteArgs {
    /// The battle's id, as printed by `battle`
    battle_id: String,
    /// Which reply was better
    choice: Choice,
    /// What you thought of the replies
    #[arg(long, default_value = "", hide_default_value = true, allow_hyphen_values = true, value_name = "TEXT")]
    feedback: String,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn vote(VoteArgs { battle_id, choice, feedback, server }: VoteArgs, out: Output) -> anyhow::Result<()> {
    server.call(async |gateway| cast(gateway, battle_id, choice, feedback, out).await.map(drop)).await
}

async fn cast(
    gateway: &Channel,
    battle_id: String,
    choice: Choice,
    feedback: String,
    out: Output,
) -> anyhow::Result<Outcome> {
    let outcome = match choice {
        Choice::Left => Outcome::Left,
        Choice::Right => Outcome::Right,
        Choice::Tie => Outcome::Tie,
        Choice::BothBad => Outcome::BothBad,
    };
    let vote = CastVoteRequest { battle_id, outcome: outcome.into(), feedback, user: String::new() };
    let battle = gateway.ranking().cast_vote(vote).await?.into_inner();
    out.print(|| json::to_value(&battle), || view::battle::revealed(&battle))?;
    Ok(outcome)
}
