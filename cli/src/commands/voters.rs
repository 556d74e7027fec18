//! `gauntlet voters`: who votes, and an admin's means against them.

use clap::builder::NonEmptyStringValueParser;
use gauntlet_proto::json;
use gauntlet_proto::v1::*;
use serde_json::json;

use super::rows::RowArgs;
use super::server::ServerArgs;
use crate::view::units::counted;
use crate::view::{self, Output};

const DEFAULT_ROWS: u32 = 50;

// To the API an empty value means everyone, so a script's unset variable must not get through.
#[derive(clap::Args)]
pub struct VoterArgs {
    /// Only the votes through keys with this name. It takes an admin
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Only the votes of this user, by the product's id for them. It takes an admin
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
}

impl VoterArgs {
    pub fn key_name(&self) -> String {
        self.key.clone().unwrap_or_default()
    }

    pub fn user(&self) -> String {
        self.user.clone().unwrap_or_default()
    }
}

#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    voter: VoterArgs,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
pub enum VotersCommand {
    /// List the voters, those with the most votes first. `battles --user ID` shows one's votes
    #[command(after_help = "Example:\n  gauntlet voters list --key shop")]
    List {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        rows: RowArgs,
    },
    /// Leave a key's or a user's votes and signals, past and future, out of every figure
    #[command(after_help = "Example:\n  gauntlet voters void --key shop --user u-1042")]
    Void(Selection),
    /// Count again what `void` left out
    #[command(after_help = "Example:\n  gauntlet voters restore --key shop --user u-1042")]
    Restore(Selection),
    /// Delete the text of a key's or a user's battles for good. Their votes still count
    #[command(after_help = "Example:\n  gauntlet voters erase --user u-1042")]
    Erase(Selection),
}

pub async fn voters(command: VotersCommand, out: Output) -> anyhow::Result<()> {
    let (change, what_happened) = match command {
        VotersCommand::List { selection, rows } => return list(selection, rows.or_at_most(DEFAULT_ROWS), out).await,
        VotersCommand::Void(selection) => (void(selection, false).await?, "Left out"),
        VotersCommand::Restore(selection) => (void(selection, true).await?, "Counted again"),
        VotersCommand::Erase(Selection { voter, server }) => {
            let request = EraseConversationsRequest { key_name: voter.key_name(), user: voter.user() };
            (
                server
                    .call(async |gateway| Ok(gateway.voters().erase_conversations(request).await?.into_inner()))
                    .await?,
                "Erased",
            )
        }
    };
    out.print(
        || json::to_value(&change),
        || format!("{what_happened}: {} ({})", counted(change.num_battles.into(), "battle"), change.id),
    )
}

async fn void(Selection { voter, server }: Selection, restore: bool) -> anyhow::Result<VoterChange> {
    let request = VoidVotesRequest { key_name: voter.key_name(), user: voter.user(), restore };
    server.call(async |gateway| Ok(gateway.voters().void_votes(request).await?.into_inner())).await
}

async fn list(Selection { voter, server }: Selection, rows: RowArgs, out: Output) -> anyhow::Result<()> {
    let (mut request, mut voters) =
        (ListVotersRequest { key_name: voter.key_name(), user: voter.user(), ..Default::default() }, Vec::new());
    let read = server.call(async |gateway| {
        while let Some(page_size) = rows.next_page(voters.len()) {
            let page =
                gateway.voters().list_voters(ListVotersRequest { page_size, ..request.clone() }).await?.into_inner();
            voters.extend(page.voters);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return Ok(());
            }
        }
        eprintln!("These are the first {}. `--all` or `--limit N` prints more.", voters.len());
        Ok(())
    });
    read.await?;
    out.print(|| json!({"voters": Vec::from_iter(voters.iter().map(json::to_value))}), || view::access::voters(&voters))
}
