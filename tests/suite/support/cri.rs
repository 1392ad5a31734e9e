//! A stand-in for a runtime's CRI socket, for the answers that the lab's containerd cannot give.
//! Its messages have the fields that containerd 2.1 and CRI-O 1.34 send.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::{BufMut, Bytes};
use prost::encoding::{bool as boolean, bytes as field};
use serde_json::json;

pub const CONTAINERD_SOCKET: &str = "run/containerd/containerd.sock";

/// What the stand-in says. It is asked anew for each call.
#[derive(Clone, Default)]
pub struct Answer {
    pub name: &'static str,
    pub version: &'static str,
    /// Why the network is not ready.
    pub complaint: Option<String>,
    pub info: Vec<(&'static str, String)>,
}

impl Answer {
    /// Returns the answer of a containerd that has loaded the first config in `conf_dir`.
    pub fn of_containerd(version: &'static str, bin_dirs: &[&str], conf_dir: &Path) -> Self {
        let first = super::names(conf_dir)
            .into_iter()
            .find(|name| name.ends_with(".conflist"));
        let networks = Vec::from_iter(first.map(|name| {
            let text = super::read(conf_dir.join(name));
            let name = serde_json::from_str::<serde_json::Value>(&text).unwrap()["name"].take();
            json!({"Config": {"Name": name, "Source": text}, "IFName": "eth0"})
        }));
        let cni = json!({"PluginDirs": bin_dirs, "PluginConfDir": "/etc/cni/net.d",
            "PluginMaxConfNum": 1, "Networks": networks});
        Self {
            name: "containerd",
            version,
            complaint: networks
                .is_empty()
                .then(|| "cni plugin not initialized".into()),
            info: vec![("cniconfig", cni.to_string())],
        }
    }

    fn encode(&self, method: &str) -> Vec<u8> {
        let message = |fields: &[(u32, &[u8])]| {
            let mut encoded = Vec::new();
            for (tag, value) in fields {
                field::encode(*tag, &value.to_vec(), &mut encoded);
            }
            encoded
        };
        if method == "Version" {
            return message(&[(2, self.name.as_bytes()), (3, self.version.as_bytes())]);
        }
        let complaint = self.complaint.clone().unwrap_or_default();
        let mut condition = message(&[(1, b"NetworkReady"), (4, complaint.as_bytes())]);
        boolean::encode(2, &self.complaint.is_none(), &mut condition);
        let mut response = message(&[(1, &message(&[(1, &condition)]))]);
        for (key, value) in &self.info {
            let entry = message(&[(1, key.as_bytes()), (2, value.as_bytes())]);
            response.extend(message(&[(2, &entry)]));
        }
        response
    }
}

/// Makes a listening socket at `path`, however long that is.
pub fn listen(path: &Path) -> UnixListener {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let near = path
        .ancestors()
        .filter(|dir| dir.is_dir())
        .find(|dir| dir.as_os_str().len() < 80);
    let short = near.unwrap().join("new.sock");
    let listener = UnixListener::bind(&short).unwrap();
    std::fs::rename(short, path).unwrap();
    listener
}

/// Serves CRI at `path` until the test ends. Returns the list of the methods that have been called.
pub fn serve_cri(
    path: &Path,
    answer: impl Fn() -> Answer + Send + 'static,
) -> Arc<Mutex<Vec<String>>> {
    let listener = listen(path);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = calls.clone();
    std::thread::spawn(move || {
        let executor = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        for stream in listener.incoming().flatten() {
            stream.set_nonblocking(true).unwrap();
            let _: Result<(), h2::Error> = executor.block_on(async {
                let stream = tokio::net::UnixStream::from_std(stream).unwrap();
                let mut connection = h2::server::handshake(stream).await?;
                // A request that is dropped before its body has come would reset its stream.
                let mut requests = Vec::new();
                while let Some((request, mut respond)) = connection.accept().await.transpose()? {
                    let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
                    let message = answer().encode(&method);
                    noted.lock().unwrap().push(method);
                    let mut framed = vec![0];
                    framed.put_u32(message.len() as u32);
                    framed.extend(message);
                    let mut body = respond.send_response(http::Response::new(()), false)?;
                    body.send_data(Bytes::from(framed), false)?;
                    let status = ("grpc-status".parse().unwrap(), 0.into());
                    body.send_trailers(http::HeaderMap::from_iter([status]))?;
                    requests.push(request);
                }
                Ok(())
            });
        }
    });
    calls
}
