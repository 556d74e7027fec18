//! Deletes the images that no entry needs any more.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use gauntlet_proto::v1::*;
use gauntlet_workflow::Selection;
use tonic::Status;

use crate::error::Error;
use crate::track::Track;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);

fn image_of(build: &Option<Build>) -> Option<&Image> {
    build.as_ref()?.image.as_ref().filter(|image| !image.collected)
}

fn mark_collected(build: &mut Option<Build>) -> Result<(), Error> {
    build.iter_mut().flat_map(|build| &mut build.image).for_each(|image| image.collected = true);
    Ok(())
}

/// Whether the timeline's last stage ended at least `time` ago.
fn has_rested(timeline: &[Stage], time: Duration) -> bool {
    let ends = timeline.iter().filter_map(|stage| SystemTime::try_from(stage.end_time?).ok());
    timeline.iter().all(Stage::is_finished) && ends.max().is_none_or(|end| end + time <= SystemTime::now())
}

impl Track {
    pub async fn keep_collecting_images(&self) {
        let grace = Duration::from_secs(self.config.args.image_grace.into());
        loop {
            tokio::time::sleep(grace.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
            if let Err(status) = self.collect_images(grace).await {
                tracing::warn!(cause = status.message(), "cannot collect the engines' images yet");
            }
        }
    }

    async fn collect_images(&self, grace: Duration) -> Result<(), Status> {
        let (mut needed, mut spare_entries, mut spare_baselines) = (HashSet::new(), Vec::new(), Vec::new());
        for campaign in self.campaigns.every(Selection::default()).await.map_err(Error::from)? {
            let entries = self.entries.under(&campaign.id).await?;
            // A build may be about to give a digest that another entry has. A round may be about to change the leader.
            let is_busy = entries.iter().any(|entry| entry.status() == EntryStatus::Pending)
                || self.round_under_way(&campaign.id).await?.is_some();
            let leader_id = self.leader_of(&campaign.id).await?;
            let is_over = matches!(campaign.status(), CampaignStatus::Closed | CampaignStatus::Failed)
                && has_rested(&campaign.timeline, grace)
                && entries.iter().all(|it| it.build.is_none() || has_rested(&it.timeline, grace));
            match image_of(&campaign.baseline) {
                Some(image) if is_over && !is_busy => spare_baselines.push((campaign.id.clone(), image.digest.clone())),
                image => needed.extend(image.map(|image| image.digest.clone())),
            }
            for entry in entries {
                let Some(digest) = image_of(&entry.build).map(|image| image.digest.clone()) else { continue };
                if is_busy || entry.id == leader_id || !has_rested(&entry.timeline, grace) {
                    needed.insert(digest);
                } else {
                    spare_entries.push((entry.id, entry.campaign, digest));
                }
            }
        }
        for (id, campaign, digest) in spare_entries.into_iter().filter(|(.., digest)| !needed.contains(digest)) {
            self.upstreams.builder.builder().delete_image(DeleteImageRequest { campaign, digest }).await?;
            self.entries.overrule(&id, |entry| mark_collected(&mut entry.build)).await?;
        }
        for (id, digest) in spare_baselines.into_iter().filter(|(_, digest)| !needed.contains(digest)) {
            self.upstreams.builder.builder().delete_image(DeleteImageRequest { campaign: id.clone(), digest }).await?;
            self.campaigns.overrule(&id, |campaign| mark_collected(&mut campaign.baseline)).await?;
        }
        Ok(())
    }
}
