//! Finds the files of a Decision 2.0 package, some of which lie in its subfolders.

use std::collections::BTreeSet;
use std::path::Path;

use gauntlet_checkpoint::{ADAPTER_FOLDER, BACKBONE_FOLDER, Checkpoint, Header, Package, file_names};

use crate::sources::Files;
use crate::{Error, OnDownload, folders};

/// If `folder` is a package, lists its files that another model does not have: its calibration and its subfolders'.
pub fn further_files(folder: &Path) -> Vec<String> {
    let read = || Package::read(folder, &file_names(folder).ok()?).ok();
    let Some(package) = Package::is_in(folder).then(read).flatten() else { return Vec::new() };
    let inner = if package.has_adapter() { ADAPTER_FOLDER } else { BACKBONE_FOLDER };
    let names = file_names(&folder.join(inner)).unwrap_or_default().into_iter();
    let names = names.filter(|name| name.ends_with(".json") || name.ends_with(".safetensors"));
    names.map(|name| format!("{inner}/{name}")).chain(package.calibration_file().map(str::to_owned)).collect()
}

impl Files {
    pub async fn package(&self) -> Result<Option<Package>, Error> {
        if !Package::is_in(&self.folder) {
            return Ok(None);
        }
        let package = Package::read(&self.folder, &self.names)?;
        if let Some(((repo, snapshot), file)) = self.on_hub.as_ref().zip(package.calibration_file()) {
            repo.fetch_small(snapshot, file).await?;
        }
        Ok(Some(package))
    }

    pub fn names_in(&self, subfolder: &str) -> Result<BTreeSet<String>, Error> {
        if let Some((_, snapshot)) = &self.on_hub {
            return Ok(snapshot.files_in(subfolder));
        }
        let path = self.folder.join(subfolder);
        if !path.is_dir() {
            return Err(gauntlet_checkpoint::Error::MissingFile(format!("the folder {subfolder}")).into());
        }
        folders::check_links(&path)?;
        Ok(file_names(&path)?)
    }

    pub async fn backbone(&self, package: &Package, download: &Option<OnDownload>) -> Result<Checkpoint, Error> {
        let listing = package.backbone(&self.names_in(BACKBONE_FOLDER)?)?;
        let headers = self.headers_in(BACKBONE_FOLDER, &Vec::from_iter(listing.shards()), download).await?;
        Ok(Checkpoint::assemble(listing, &headers)?)
    }

    /// Reads the headers of a subfolder's weights. With `download`, it downloads the weights first.
    pub async fn headers_in(
        &self,
        subfolder: &str,
        files: &[&str],
        download: &Option<OnDownload>,
    ) -> Result<Vec<Header>, Error> {
        let paths = Vec::from_iter(files.iter().map(|file| format!("{subfolder}/{file}")));
        if let Some(((repo, _), on_download)) = self.on_hub.as_ref().zip(download.as_ref()) {
            repo.download(&self.revision, &Vec::from_iter(paths.iter().map(String::as_str)), on_download).await?;
        }
        let mut headers = Vec::new();
        for (file, path) in files.iter().zip(&paths) {
            let header = match &self.on_hub {
                Some((repo, snapshot)) if download.is_none() => repo.header(snapshot, path).await?,
                _ => Header::read(&self.folder, path)?,
            };
            headers.push(header.of_file(file));
        }
        Ok(headers)
    }
}
