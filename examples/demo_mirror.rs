//! The web server of `scripts/demo`: serves the files in one directory on loopback, and prints its
//! address.
//!
//! It uses only the standard library, so that `rustc` alone builds it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

fn main() -> io::Result<()> {
    let dir = PathBuf::from(
        std::env::args_os()
            .nth(1)
            .ok_or_else(|| io::Error::other("usage: demo_mirror DIR"))?,
    );
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    println!("http://{}", listener.local_addr()?);
    for stream in listener.incoming() {
        if let Err(error) = stream.and_then(|stream| serve_request(&stream, &dir)) {
            eprintln!("demo_mirror: {error}");
        }
    }
    Ok(())
}

/// Answers one HTTP request with the file in `dir` that has the last name in its path, or with 404.
fn serve_request(mut stream: &TcpStream, dir: &Path) -> io::Result<()> {
    let mut lines = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let request = lines.next().unwrap_or_default();
    // Closing with the headers unread would reset the connection.
    lines.for_each(drop);
    // Only the last component counts, so no request reaches outside `dir`.
    let name = request
        .split(' ')
        .nth(1)
        .and_then(|target| Path::new(target).file_name());
    let Some(mut file) = name.and_then(|name| File::open(dir.join(name)).ok()) else {
        return stream.write_all(
            b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
        );
    };
    write!(
        stream,
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        file.metadata()?.len()
    )?;
    io::copy(&mut file, &mut stream).map(drop)
}
