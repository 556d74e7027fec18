//! Pointing stable names at submissions, and keeping those submissions live.

use gauntlet_db::Held;
use gauntlet_proto::is_same_person;
use gauntlet_proto::v1::{
    ChallengerDecision, SettleChallengerRequest, StableName, SubmissionStatus, UpdateChallengersRequest,
};
use gauntlet_requests::in_range;
use gauntlet_spine::caller::Caller;
use gauntlet_spine::names::FRESH_FOR;
use gauntlet_spine::replicas::START_TIMEOUT;
use gauntlet_workflow::NotFound;

use crate::error::Error;
use crate::pipeline::Pipeline;
use crate::stable_name;

const MAX_NAMES: usize = 1000;
const MAX_NAMES_OF_A_DEVELOPER: usize = 50;
const CHAMPION: &str = "a name's champion";

impl Pipeline {
    pub async fn find_name(&self, id: &str, is_brief: bool) -> Result<StableName, Error> {
        let found = self.store.name(&id.to_ascii_lowercase(), is_brief).await?;
        Ok(found.ok_or_else(|| NotFound { noun: "name or submission", id: id.to_owned() })?)
    }

    pub async fn promote(&self, caller: &Caller, id: &str, champion: &str, cause: String) -> Result<StableName, Error> {
        let id = stable_name::checked(id)?;
        self.check_owner(caller, champion).await?;
        self.own_or_new_name(caller, &id).await?;
        self.wake(champion).await?;

        let held = self.naming.hold().await?;
        let mut name = self.own_or_new_name(caller, &id).await?;
        self.check_deployed(champion, CHAMPION).await?;
        if name.champion != champion {
            stable_name::promote(&mut name, champion, cause);
            self.store.put_name(&name).await?;
        }
        outwait_gateways(held).await;
        Ok(name)
    }

    pub async fn roll_back(&self, caller: &Caller, id: &str, from: &str, cause: String) -> Result<StableName, Error> {
        let seen = owned(caller, self.find_name(id, false).await?)?;
        let StableName { id, champion, previous, .. } = &seen;
        if !from.is_empty() && from != champion {
            return Err(Error::Conflict(format!("from: {id} points to {champion}, not {from:.100}")));
        } else if previous.is_empty() {
            return Err(Error::Conflict(format!("{id} has no live champion from before {champion}")));
        }
        self.wake(previous).await?;

        let held = self.naming.hold().await?;
        let mut name = self.find_name(id, false).await?;
        // Two people who roll back at once mean to undo one promotion.
        if name != seen {
            return Err(Error::Conflict(format!("{id} was changed meanwhile, and points to {}", name.champion)));
        }
        let live = self.store.all(&[SubmissionStatus::Deployed]).await?;
        stable_name::roll_back(&mut name, |id| live.iter().any(|it| it.id == id), cause);
        self.store.put_name(&name).await?;
        outwait_gateways(held).await;
        Ok(name)
    }

    pub async fn update_challengers(
        &self,
        caller: &Caller,
        request: &UpdateChallengersRequest,
    ) -> Result<StableName, Error> {
        in_range("add: number of challengers", request.add.len(), 0..=stable_name::MAX_CHALLENGERS)?;
        let held = self.naming.hold().await?;
        let mut name = owned(caller, self.find_name(&request.id, false).await?)?;
        for id in &request.add {
            self.check_owner(caller, id).await?;
            self.check_deployed(id, "a challenger").await?;
        }
        stable_name::update_challengers(&mut name, request)?;
        self.store.put_name(&name).await?;
        outwait_gateways(held).await;
        Ok(name)
    }

    pub async fn settle_challenger(&self, request: SettleChallengerRequest) -> Result<StableName, Error> {
        let (decision, SettleChallengerRequest { id, submission_id, champion, cause, .. }) =
            (request.decision(), request);
        let is_promotion = decision == ChallengerDecision::Promote;
        if is_promotion {
            self.wake(&submission_id).await?;
        }
        let held = self.naming.hold().await?;
        let mut name = self.find_name(&id, false).await?;
        if is_promotion {
            self.check_deployed(&submission_id, CHAMPION).await?;
        }
        if name.champion == champion {
            stable_name::settle(&mut name, &submission_id, decision, cause);
            self.store.put_name(&name).await?;
            outwait_gateways(held).await;
        }
        Ok(name)
    }

    pub async fn delete_name(&self, caller: &Caller, id: &str) -> Result<StableName, Error> {
        let held = self.naming.hold().await?;
        let name = owned(caller, self.find_name(id, false).await?)?;
        self.store.delete_name(&name.id).await?;
        outwait_gateways(held).await;
        Ok(name)
    }

    /// Fails if a name needs the submission. Otherwise none can come to need it until the guard is dropped.
    pub async fn while_unnamed(&self, id: &str) -> Result<Held<'_>, Error> {
        let held = self.naming.hold().await?;
        let Some(name) = self.store.names().await?.into_iter().find(|name| name.needs(id)) else { return Ok(held) };
        let relation = if name.champion == id { "points" } else { "would roll back" };
        Err(Error::Conflict(format!("the name {} {relation} to {id}: move that name on, or delete it, first", name.id)))
    }

    async fn own_or_new_name(&self, caller: &Caller, id: &str) -> Result<StableName, Error> {
        if let Some(name) = self.store.name(id, false).await? {
            return owned(caller, name);
        }
        let (all, owner) = (self.store.names().await?, caller.developer.clone().unwrap_or_default());
        let own = all.iter().filter(|name| caller.is_developer() && is_same_person(&name.owner, &owner));
        if all.len() >= MAX_NAMES || own.count() >= MAX_NAMES_OF_A_DEVELOPER {
            let limits = format!("{MAX_NAMES} names, and {MAX_NAMES_OF_A_DEVELOPER} for each developer");
            return Err(Error::TooMany(format!("id: there may be {limits}: delete one first")));
        }
        Ok(StableName { id: id.into(), owner, ..StableName::default() })
    }

    async fn check_deployed(&self, id: &str, wish: &'static str) -> Result<(), Error> {
        match self.store.find(id).await?.status() {
            SubmissionStatus::Deployed => Ok(()),
            status => Err(Error::WrongStatus { id: id.into(), status, wish }),
        }
    }

    /// A name moves only to a replica that is ready, so its users neither wait for a start nor meet one that fails.
    async fn wake(&self, id: &str) -> Result<(), Error> {
        self.check_deployed(id, CHAMPION).await?;
        let awake = self.stages.replicas.awake(id, START_TIMEOUT).await;
        awake.map(drop).map_err(|status| Error::Unavailable(status.message().into()))
    }
}

fn owned(caller: &Caller, name: StableName) -> Result<StableName, Error> {
    match &caller.developer {
        Some(developer) if !is_same_person(&name.owner, developer) => {
            let owner = if name.owner.is_empty() { "the admins'".into() } else { format!("{}'s", name.owner) };
            Err(Error::Denied(format!("the name {} is {owner}, and this key is {developer}'s", name.id)))
        }
        _ => Ok(name),
    }
}

/// The lock is kept meanwhile, so that the old champion cannot be torn down while a gateway still calls it.
async fn outwait_gateways(_naming: Held<'_>) {
    tokio::time::sleep(FRESH_FOR).await;
}
