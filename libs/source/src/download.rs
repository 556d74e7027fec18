//! Downloads weights into the hub's cache. A download resumes, and a file appears only once it is verified.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use hf_hub::HFError;
use hf_hub::repository::RepoTreeEntry;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::hub::Repo;
use crate::{Error, OnDownload};

struct Listed {
    name: String,
    size: u64,
    /// Git's id of the file or, for one in Git LFS, of the pointer that holds its SHA-256. Absent from a mirror that
    /// lists no files.
    object_id: Option<String>,
    in_lfs: bool,
}

impl Repo {
    pub async fn download(&self, commit: &str, files: &[&str], on_download: &OnDownload) -> Result<(), Error> {
        let tree: Vec<_> = match self.api.list_tree().revision(commit).send()?.try_collect().await {
            Err(HFError::Http { context }) if context.status == reqwest::StatusCode::NOT_FOUND => {
                return self.download_unlisted(commit, files, on_download).await;
            }
            tree => tree?,
        };
        for &name in files {
            let listed = tree.iter().find_map(|entry| match entry {
                RepoTreeEntry::File { path, size, oid, lfs, .. } if path == name => {
                    Some(Listed { name: name.into(), size: *size, object_id: Some(oid.clone()), in_lfs: lfs.is_some() })
                }
                _ => None,
            });
            let listed = listed
                .filter(|file| file.object_id.iter().flat_map(|id| id.bytes()).all(|byte| byte.is_ascii_hexdigit()));
            let listed = listed.ok_or_else(|| Error::HubFailed(format!("it lists no hash of {name}")))?;
            self.download_one(commit, listed, on_download).await?;
        }
        Ok(())
    }

    /// Some mirrors serve a commit's files, but not its listing.
    async fn download_unlisted(&self, commit: &str, files: &[&str], on_download: &OnDownload) -> Result<(), Error> {
        tracing::warn!(commit, "the hub lists no hashes for this commit, so only its files' sizes are checked");
        for &name in files {
            let size = self.api.get_file_metadata().filepath(name).revision(commit).send().await?.file_size;
            if size == 0 {
                return Err(Error::HubFailed(format!("it gives neither a hash nor a size of {name}")));
            }
            self.download_one(commit, Listed { name: name.into(), size, object_id: None, in_lfs: true }, on_download)
                .await?;
        }
        Ok(())
    }

    async fn download_one(&self, commit: &str, file: Listed, on_download: &OnDownload) -> Result<(), Error> {
        let (link, blobs) = (self.snapshot(commit).join(&file.name), self.cache.join("blobs"));
        let id = file.object_id.clone().unwrap_or_else(|| hex::encode(Sha1::digest(format!("{commit}/{}", file.name))));
        let (path, target) = (blobs.join(format!("{id}.partial")), link.clone());
        let Some(mut partial) = self.on_disk(move || Partial::open(path, &target)).await? else { return Ok(()) };
        // A connection that broke after some progress is taken up again at once.
        while partial.size < file.size {
            let before = partial.size;
            let outcome = self.append(commit, &file, &mut partial, on_download).await;
            if partial.size <= before || matches!(outcome, Err(Error::Cache { .. })) {
                return outcome.and(Err(Error::HubFailed(format!("{} ended early", file.name))));
            }
        }
        let name = file.name.clone();
        let verified = self.on_disk(move || partial.finish(&file, &link)).await?;
        verified
            .then_some(())
            .ok_or_else(|| Error::HubFailed(format!("{name} does not match its hash, and was discarded")))
    }

    async fn append(
        &self,
        commit: &str,
        file: &Listed,
        partial: &mut Partial,
        on_download: &OnDownload,
    ) -> Result<(), Error> {
        let rest = (partial.size > 0).then_some(partial.size..file.size);
        let request = self.api.download_file_stream().filename(&file.name).revision(commit).maybe_range(rest);
        let (length, mut body) = request.send().await?;
        // A server that ignores the range sends what is already here too.
        let mut repeated = if length == Some(file.size) { partial.size } else { 0 };
        while partial.size < file.size
            && let Some(chunk) = body.try_next().await?
        {
            let new = &chunk[chunk.len().min(repeated as usize)..];
            repeated -= (chunk.len() - new.len()) as u64;
            partial.file.write_all(new).map_err(|cause| self.cache_error(cause))?;
            partial.size += new.len() as u64;
            on_download(&file.name, partial.size, file.size);
        }
        Ok(())
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        tokio::task::spawn_blocking(work)
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(|cause| self.cache_error(cause))
    }

    fn cache_error(&self, cause: io::Error) -> Error {
        Error::Cache { folder: self.cache.clone(), cause }
    }
}

/// The start of a file, locked against other processes.
struct Partial {
    file: File,
    path: PathBuf,
    size: u64,
}

impl Partial {
    /// Gives nothing if another process has finished `link` meanwhile.
    fn open(path: PathBuf, link: &Path) -> io::Result<Option<Self>> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        loop {
            let file = File::options().create(true).read(true).append(true).open(&path)?;
            file.lock()?;
            if link.is_file() {
                return Ok(None);
            }
            // Otherwise the last holder has discarded it.
            if path.exists() {
                return Ok(Some(Self { size: file.metadata()?.len(), file, path }));
            }
        }
    }

    /// Moves it to its place in the cache, or discards it if it is not the file that was listed.
    fn finish(self, listed: &Listed, link: &Path) -> io::Result<bool> {
        let blob_header = |size: u64| Sha1::new_with_prefix(format!("blob {size}\0"));
        let (blob, object_id) = if listed.in_lfs {
            let hash = self.hash(Sha256::new())?;
            let pointer =
                format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {}\n", self.size);
            (hash, hex::encode(blob_header(pointer.len() as u64).chain_update(pointer).finalize()))
        } else {
            let hash = self.hash(blob_header(self.size))?;
            (hash.clone(), hash)
        };
        if self.size != listed.size || listed.object_id.as_ref().is_some_and(|id| *id != object_id) {
            return fs::remove_file(&self.path).map(|()| false);
        }
        self.file.sync_all()?;
        if link.is_symlink() {
            fs::remove_file(link)?;
        }
        // It leads nowhere until the rename, so a crash between the two leaves the download to be finished again.
        std::os::unix::fs::symlink(Path::new("../../blobs").join(&blob), link)?;
        fs::rename(&self.path, self.path.with_file_name(blob)).map(|()| true)
    }

    fn hash(&self, mut hasher: impl Digest) -> io::Result<String> {
        let mut reader = BufReader::with_capacity(1 << 20, File::open(&self.path)?);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            let length = bytes.len();
            hasher.update(bytes);
            reader.consume(length);
        }
        Ok(hex::encode(hasher.finalize()))
    }
}
