//! Where `export` reads a submission and its artifacts: a running platform, or the data folder that `run` left.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt};
use gauntlet_artifacts::Store;
use gauntlet_proto::v1::{FilePiece, GetSubmissionRequest, Progress, ReadSubmissionArtifactRequest, Submission};
use gauntlet_spine::client::Channel;
use tokio::io::AsyncWriteExt;

use crate::platform::data_folder;

#[derive(clap::Args)]
#[command(next_help_heading = "With no platform running")]
pub struct DataArgs {
    /// The data folder to read, such as the one that `run` used [default: GAUNTLET_DATA, or ~/.local/share/gauntlet]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    database: gauntlet_db::Args,
    #[command(flatten)]
    artifacts: gauntlet_artifacts::Args,
}

impl DataArgs {
    pub fn folder(&self) -> Option<PathBuf> {
        self.data.clone().or_else(|| std::env::var_os("GAUNTLET_DATA").map(PathBuf::from))
    }
}

pub enum Origin {
    Platform(Channel),
    Data(Store),
}

impl Origin {
    pub async fn of_platform(gateway: &Channel, id: &str) -> anyhow::Result<(Self, Submission)> {
        let submission = gateway.intake().get_submission(GetSubmissionRequest { id: id.into() }).await?;
        Ok((Self::Platform(gateway.clone()), submission.into_inner()))
    }

    pub async fn of_data(args: &DataArgs, id: &str) -> anyhow::Result<(Self, Submission)> {
        let data = data_folder(args.folder())?;
        let read = async {
            ensure!(data.is_dir(), "there is no such folder: give the --data that `run` had, or a platform's --server");
            let submission = gauntlet_intake::stored_submission(&args.database.location(&data)?, id).await?;
            Ok((Self::Data(args.artifacts.open(&data)?), submission))
        };
        read.await.with_context(|| data.display().to_string())
    }

    /// Writes one of a submission's artifacts to `folder`, which must be new.
    pub async fn copy(&self, id: &str, key: &str, folder: &Path, show: impl Fn(Progress)) -> anyhow::Result<()> {
        let mut pieces = match self {
            Self::Data(store) => gauntlet_quantizer::read_artifact(store.clone(), key)?,
            Self::Platform(gateway) => {
                let request = ReadSubmissionArtifactRequest { id: id.into(), key: key.into() };
                gateway.intake().read_submission_artifact(request).await?.into_inner().boxed()
            }
        };
        std::fs::create_dir(folder)?;
        while let Some(FilePiece { file, data, file_bytes }) = pieces.try_next().await? {
            ensure!(
                Path::new(&file).file_name() == Some(file.as_ref()),
                "the platform sent {file:?}, which is no file's name"
            );
            let mut open = tokio::fs::File::options().create(true).append(true).open(folder.join(&file)).await?;
            open.write_all(&data).await?;
            open.flush().await?;
            show(Progress::download(&file, open.metadata().await?.len(), file_bytes));
        }
        Ok(())
    }
}
