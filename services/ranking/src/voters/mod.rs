//! Voters: who they are, who may read their text, and what an admin can do about them.

pub mod identity;
pub mod privacy;

use std::sync::Arc;

use gauntlet_proto::paging;
use gauntlet_proto::v1::voter_service_server::VoterService;
use gauntlet_proto::v1::*;
use gauntlet_requests::max_bytes;
use gauntlet_spine::reply_id::MAX_USER_BYTES;
use tonic::{Request, Response, Status};

use crate::Shared;
use crate::store::{Voters, unavailable};

pub struct Service(pub Arc<Shared>);

fn some_voters(key_name: &str, user: &str) -> Result<Voters, Status> {
    max_bytes("key_name", key_name.len(), MAX_USER_BYTES)?;
    max_bytes("user", user.len(), MAX_USER_BYTES)?;
    let voters = Some(Voters::new(key_name, user)).filter(|voters| !voters.is_everyone());
    voters.ok_or_else(|| Status::invalid_argument("user: give a user, a key's name, or both"))
}

#[tonic::async_trait]
impl VoterService for Service {
    async fn list_voters(&self, request: Request<ListVotersRequest>) -> Result<Response<ListVotersResponse>, Status> {
        let (ListVotersRequest { page_size, page_token, key_name, user }, store) =
            (request.into_inner(), &self.0.store);
        let (skip, size) = (paging::position::<u32>(&page_token)?.into(), paging::size(page_size));
        let mut voters =
            store.voters(&Voters::new(&key_name, &user), skip, size as u64 + 1).await.map_err(unavailable)?;
        let next_page_token = paging::cut(&mut voters, size, |_| (skip + size as u64).to_string());
        let voids = store.voids().await.map_err(unavailable)?;
        voters.iter_mut().for_each(|voter| voter.voided = voids.cover(&voter.key_name, &voter.user));
        Ok(Response::new(ListVotersResponse { voters, next_page_token }))
    }

    async fn void_votes(&self, request: Request<VoidVotesRequest>) -> Result<Response<VoterChange>, Status> {
        let (VoidVotesRequest { key_name, user, restore }, store) = (request.into_inner(), &self.0.store);
        let voters = some_voters(&key_name, &user)?;
        store.set_void(&voters, !restore).await.map_err(unavailable)?;
        if !restore {
            let num_battles = store.count_votes(&voters).await.map_err(unavailable)? as u32;
            return Ok(Response::new(VoterChange { id: voters.to_string(), num_battles }));
        }
        let voids = store.voids().await.map_err(unavailable)?;
        if voids.include(&voters) {
            let advice = "with all of that key, or under every key: restore that too";
            return Err(Status::failed_precondition(format!("the votes of {voters} are also void {advice}")));
        }
        let all = store.voters(&voters, 0, u32::MAX.into()).await.map_err(unavailable)?;
        let (void, restored): (Vec<_>, Vec<_>) = all.iter().partition(|it| voids.cover(&it.key_name, &it.user));
        let except = void.first().map(|first| {
            let more = if void.len() > 1 { format!(" and {} more", void.len() - 1) } else { String::new() };
            format!(", except {}{more}, voided separately", Voters::new(&first.key_name, &first.user))
        });
        let id = format!("{voters}, restored{}", except.unwrap_or_default());
        Ok(Response::new(VoterChange { id, num_battles: restored.iter().map(|voter| voter.num_votes).sum() }))
    }

    async fn erase_conversations(
        &self,
        request: Request<EraseConversationsRequest>,
    ) -> Result<Response<VoterChange>, Status> {
        let voters = some_voters(&request.get_ref().key_name, &request.get_ref().user)?;
        let erase = |battle| Battle { erased: true, ..privacy::without_text(battle) };
        let num_battles = self.0.store.erase(&voters, erase).await.map_err(unavailable)? as u32;
        Ok(Response::new(VoterChange { id: voters.to_string(), num_battles }))
    }
}
