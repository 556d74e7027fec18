//! The client of the Hugging Face hub. It uses plain HTTP, over which the hub also serves files stored in Xet. It
//! verifies every file that it returns, even one that another program put in the cache.

mod cache;
mod digest;
mod download;
mod http;
mod ledger;
mod settings;
mod tree;

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use gauntlet_checkpoint::{
    ADAPTER_CONFIG, ADAPTER_FOLDER, BACKBONE_FOLDER, CONFIG_FILE, Checkpoint, DECISION_FILES, FOREIGN_FILES, Header,
    Listing, MANIFEST_FILE, PACKAGE_MANIFEST, SUPPORT_FILES, WEIGHTS_INDEX,
};

use self::cache::Cache;
pub use self::cache::files_below;
use self::download::{FileRequest, ended_early};
use self::http::Client;
use self::ledger::Entry;
pub use self::ledger::InUse;
use self::settings::Settings;
use self::tree::Tree;
use crate::{Error, OnDownload};

/// The folder of a model's named chat templates.
pub const TEMPLATES: &str = "additional_chat_templates";
const PARALLEL_REQUESTS: usize = 8;
/// Small files are fetched before a model's size is checked, and are read into memory.
const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

pub fn is_small_file(file: &str) -> bool {
    let template = file.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    SUPPORT_FILES.contains(&file)
        || FOREIGN_FILES.contains(&file)
        || [WEIGHTS_INDEX, MANIFEST_FILE, ADAPTER_CONFIG].contains(&file)
        || is_small_file_of_package(file)
        || template.is_some_and(|name| name.ends_with(".jinja") && !name.contains('/'))
}

/// Whether this is one of a Decision 2.0 package's files that validation reads.
fn is_small_file_of_package(file: &str) -> bool {
    match file.split_once('/') {
        Some((BACKBONE_FOLDER, CONFIG_FILE | WEIGHTS_INDEX) | (ADAPTER_FOLDER, ADAPTER_CONFIG)) => true,
        Some(_) => false,
        None => file == PACKAGE_MANIFEST || DECISION_FILES.contains(&file),
    }
}

/// One commit of a repo, with its small files in the cache.
pub struct Snapshot {
    pub commit: String,
    pub folder: PathBuf,
    /// The names of the files in its top folder, downloaded or not.
    pub files: BTreeSet<String>,
    tree: Tree,
}

impl Snapshot {
    /// The names of the files directly in a subfolder, downloaded or not.
    pub fn files_in(&self, subfolder: &str) -> BTreeSet<String> {
        let split = self.tree.files.keys().filter_map(|file| file.rsplit_once('/'));
        split.filter(|(folder, _)| *folder == subfolder).map(|(_, name)| name.to_owned()).collect()
    }
}

pub struct Repo {
    /// `org/name`.
    id: String,
    client: Client,
    cache: Cache,
    has_symlinks: bool,
    limit_bytes: u64,
}

impl Repo {
    pub fn new(id: &str) -> Result<Self, Error> {
        let settings = Settings::from_environment()?;
        Ok(Self {
            id: id.into(),
            client: Client::new(&settings)?,
            cache: Cache::new(&settings.cache, id),
            has_symlinks: settings.has_symlinks,
            limit_bytes: settings.limit_bytes,
        })
    }

    /// Resolves the revision, `main` by default, and downloads its small files. The repo need not be a model that we
    /// can serve.
    pub async fn snapshot(&self, revision: Option<&str>) -> Result<Snapshot, Error> {
        let tree = self.tree(revision.unwrap_or("main")).boxed().await?;
        let small = tree.files.keys().filter(|file| is_small_file(file));
        several(small.map(|file| self.bring_small(&tree, file).boxed()).collect()).await?;
        let files = tree.files.keys().filter(|file| !file.contains('/')).cloned().collect();
        Ok(Snapshot { commit: tree.commit.clone(), folder: self.cache.snapshot(&tree.commit), files, tree })
    }

    /// Downloads a small file that has no fixed name, so that [`Self::snapshot`] could not know of it.
    pub async fn fetch_small(&self, snapshot: &Snapshot, file: &str) -> Result<(), Error> {
        self.bring_small(&snapshot.tree, file).boxed().await
    }

    /// Validates the revision from its small files and its shards' headers.
    pub async fn inspect(&self, snapshot: &Snapshot) -> Result<Checkpoint, Error> {
        let listing = Listing::read(&snapshot.folder, &snapshot.files).map_err(|error| {
            // With only a partial listing from the cache, a missing file may still exist on the hub.
            self.client.unreachable().filter(|_| snapshot.tree.is_partial).unwrap_or(error.into())
        })?;
        let headers =
            several(listing.shards().into_iter().map(|it| self.header(snapshot, it).boxed()).collect()).await?;
        Ok(Checkpoint::assemble(listing, &headers)?)
    }

    /// Downloads the weights `files` into the commit's snapshot, and marks them as [`InUse`]. Include files that are
    /// already cached, so that they too are verified and kept from eviction.
    pub async fn download(&self, commit: &str, files: &[&str], on_download: &OnDownload) -> Result<(), Error> {
        let tree = self.tree(commit).boxed().await?;
        // Mark every file as in use before downloading any, or making room for one could evict another.
        let mut all = Vec::new();
        for file in files {
            let request = self.file_request(&tree, file).boxed().await?;
            all.push(FileRequest { entry: Entry::hold(&self.cache, &request.blob()).await, ..request });
        }
        for request in all {
            self.bring(request, Some(on_download)).boxed().await?;
        }
        Ok(())
    }

    /// Reads a safetensors file's header without downloading the rest.
    pub async fn header(&self, snapshot: &Snapshot, file: &str) -> Result<Header, Error> {
        let (request, path) = (self.file_request(&snapshot.tree, file).await?, snapshot.folder.join(file));
        if ledger::is_checked(&self.cache, &request.blob(), &path) {
            return Ok(Header::read(&snapshot.folder, file)?);
        }
        match self.remote_header(&request).await {
            // The cached file is unverified. Use its header if it parses, and otherwise blame the hub, not the model.
            Err(error) if self.client.unreachable().is_some() => {
                Header::read(&snapshot.folder, file).map_err(|_| error)
            }
            header => header,
        }
    }

    async fn remote_header(&self, request: &FileRequest) -> Result<Header, Error> {
        let (file, size, mut body) = (&request.file, request.digest.size, self.open(request, 0).await?);
        let (mut bytes, mut end) = (Vec::new(), Header::PREFIX_BYTES.min(size));
        loop {
            while (bytes.len() as u64) < end {
                bytes.extend(body.next().await?.ok_or_else(|| ended_early(file))?);
            }
            end = Header::end(file, &bytes, size)?;
            if let Some(json) = bytes.get(Header::PREFIX_BYTES as usize..end as usize) {
                return Ok(Header::parse(file, json, size)?);
            }
        }
    }

    async fn bring_small(&self, tree: &Tree, file: &str) -> Result<(), Error> {
        let request = self.file_request(tree, file).await?;
        match request.digest.size {
            size @ MAX_SMALL_FILE_BYTES.. => Err(Error::Refused(format!(
                "{file}: is {} MiB, and must be under {} MiB",
                size >> 20,
                MAX_SMALL_FILE_BYTES >> 20
            ))),
            _ => self.bring(request, None).await,
        }
    }

    async fn file_request(&self, tree: &Tree, file: &str) -> Result<FileRequest, Error> {
        Ok(FileRequest {
            commit: tree.commit.clone(),
            file: file.into(),
            digest: self.digest(tree, file).await?,
            entry: None,
        })
    }

    fn file_url(&self, commit: &str, file: &str) -> reqwest::Url {
        self.client.url(self.id.split('/').chain(["resolve", commit]).chain(file.split('/')))
    }
}

async fn several<T>(requests: Vec<BoxFuture<'_, Result<T, Error>>>) -> Result<Vec<T>, Error> {
    futures::stream::iter(requests).buffered(PARALLEL_REQUESTS).try_collect().await
}
