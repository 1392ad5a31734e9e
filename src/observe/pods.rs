//! What the runtime remembers about running pods.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::files;
use crate::error::Result;
use crate::snapshot::facts::{Attachment, RESULTS_DIR};
use crate::sys::root::Root;

/// All that the runtime may yet tear down.
pub fn attachments(root: &Root) -> Result<Vec<Attachment>> {
    // The link under /proc leads to no path, so it is not followed.
    let is_missing = |namespace: &Path| {
        let found = root.entry(namespace).symlink_metadata();
        found.is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
    };

    let dir = Path::new(RESULTS_DIR);
    let mut attachments = Vec::new();
    for name in root.names(dir)? {
        let bytes = files::content(&root.follow(&dir.join(name)))?;
        if let Some(mut attachment) = bytes.and_then(|bytes| parse(&bytes)) {
            attachment.is_namespace_missing =
                attachment.namespace.as_deref().is_some_and(is_missing);
            attachments.push(attachment);
        }
    }
    Ok(attachments)
}

/// `None` for a file that a crash has left empty or cut short.
fn parse(bytes: &[u8]) -> Option<Attachment> {
    let result: Value = serde_json::from_slice(bytes).ok()?;
    let argument = |key: &str| {
        Some(
            result["cniArgs"]
                .as_array()?
                .iter()
                .find(|pair| pair[0] == key)?[1]
                .as_str()?
                .to_owned(),
        )
    };
    Some(Attachment {
        network: result["networkName"].as_str()?.into(),
        interface: result["ifName"].as_str().unwrap_or("eth0").into(),
        container: result["containerId"].as_str().unwrap_or_default().into(),
        namespace: result["netns"]
            .as_str()
            .map(PathBuf::from)
            .filter(|path| path.is_absolute()),
        is_namespace_missing: false,
        pod: argument("K8S_POD_NAMESPACE").zip(argument("K8S_POD_NAME")),
    })
}
