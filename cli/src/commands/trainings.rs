//! `gauntlet trainings`: reward models that a running platform trains on its own votes.

use std::time::Duration;

use gauntlet_hub::Source;
use gauntlet_proto::v1::*;
use gauntlet_proto::{json, paging};
use gauntlet_spine::client::Channel;
use serde_json::json;

use super::follow::Outage;
use super::server::ServerArgs;
use crate::view::progress::Bars;
use crate::view::{self, Output};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct TrainingArgs {
    /// The training's id, such as training-1
    id: String,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
pub enum TrainingsCommand {
    /// Train on the earlier votes, and offer the model if it beats the current one on the later votes
    #[command(after_help = "Example:\n  gauntlet trainings start --watch")]
    Start {
        /// The backbone's repo or folder [default: HuggingFaceTB/SmolLM2-135M-Instruct]
        #[arg(long, value_name = "MODEL")]
        base: Option<String>,
        /// The reward model to beat [default: the platform's judge]
        #[arg(long, value_name = "MODEL")]
        current: Option<String>,
        /// Follow it to its end
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        server: ServerArgs,
    },
    /// List the trainings, newest first
    #[command(after_help = "Example:\n  gauntlet trainings list")]
    List(ServerArgs),
    /// Show a training's timeline and result
    #[command(after_help = "Example:\n  gauntlet trainings show training-1")]
    Show(TrainingArgs),
    /// Follow a training to its end
    #[command(after_help = "Example:\n  gauntlet trainings watch training-1")]
    Watch(TrainingArgs),
    /// End a training that is under way
    #[command(after_help = "Example:\n  gauntlet trainings cancel training-1")]
    Cancel(TrainingArgs),
}

pub async fn trainings(command: TrainingsCommand, out: Output) -> anyhow::Result<()> {
    let (training, was_followed) = match command {
        TrainingsCommand::List(server) => return list(&server, out).await,
        TrainingsCommand::Start { base, current, watch, server } => {
            let [base, current] = [base, current].map(|model| Source::canonical(&model.unwrap_or_default()));
            let start = async |gateway: &Channel| {
                let request = CreateTrainingRequest { base, current, request_id: String::new() };
                let made = gateway.trainings().create_training(request).await?.into_inner();
                if watch { follow(gateway, made.id).await } else { Ok(made) }
            };
            (server.call(start).await?, watch)
        }
        TrainingsCommand::Watch(TrainingArgs { id, server }) => {
            (server.call(async |gateway| follow(gateway, id).await).await?, true)
        }
        TrainingsCommand::Show(TrainingArgs { id, server }) => (
            server
                .call(async |gateway| Ok(gateway.trainings().get_training(GetTrainingRequest { id }).await?))
                .await?
                .into_inner(),
            false,
        ),
        TrainingsCommand::Cancel(TrainingArgs { id, server }) => (
            server
                .call(async |gateway| Ok(gateway.trainings().cancel_training(CancelTrainingRequest { id }).await?))
                .await?
                .into_inner(),
            false,
        ),
    };
    out.print(|| json::to_value(&training), || view::training::details(&training))?;
    let has_failed = matches!(training.status(), TrainingStatus::Failed | TrainingStatus::Cancelled);
    anyhow::ensure!(!(was_followed && has_failed), "{}: {}", training.id, training.conclusion);
    Ok(())
}

async fn follow(gateway: &Channel, id: String) -> anyhow::Result<Training> {
    let (mut bar, mut outage) = (Bars::default().submission(&id), Outage::default());
    loop {
        match gateway
            .trainings()
            .get_training(GetTrainingRequest { id: id.clone() })
            .await
            .map(tonic::Response::into_inner)
        {
            Ok(training) if training.status() != TrainingStatus::Pending => return Ok(training),
            Ok(training) => {
                bar.update_stages(&id, &training.timeline, None);
                outage = Outage::default();
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            Err(status) => outage.wait(status).await?,
        }
    }
}

async fn list(server: &ServerArgs, out: Output) -> anyhow::Result<()> {
    let all = server.call(async |gateway| {
        let page = async |page_token| {
            let request = ListTrainingsRequest { page_size: paging::MAX_PAGE_SIZE, page_token };
            let page = gateway.trainings().list_trainings(request).await?.into_inner();
            Ok((page.trainings, page.next_page_token))
        };
        Ok(paging::all(page).await?)
    });
    let all = all.await?;
    out.print(|| json!({"trainings": Vec::from_iter(all.iter().map(json::to_value))}), || view::training::list(&all))
}
