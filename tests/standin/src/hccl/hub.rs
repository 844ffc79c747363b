//! The rendezvous and relay of one communicator's ranks. It ends when any of them leaves.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;
use std::{env, io, process, thread};

use super::collective;
use super::link::{Link, Message};
use crate::runtime::work::FOREVER;

/// Root info is random, but for the root's IP address and port at its start, and a hash of all the rest at its end.
/// So it works only if it is relayed whole.
pub type RootInfo = [u8; 4108];
const HASH_AT: usize = 4100;

/// Ranks with different values of `HCCL_IF_IP` are on different hosts. Without it, they use no network.
pub fn this_host() -> Ipv4Addr {
    env::var("HCCL_IF_IP").ok().and_then(|text| text.parse().ok()).unwrap_or(Ipv4Addr::UNSPECIFIED)
}

fn hash(info: &RootInfo) -> u64 {
    info[..HASH_AT].iter().fold(0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

fn local_address(info: &RootInfo) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("pypto-standin-{:016x}", hash(info)))
}

pub fn start() -> io::Result<RootInfo> {
    let random = RandomState::new();
    let host = this_host();
    let mut info = std::array::from_fn(|index| random.hash_one((process::id(), index)) as u8);
    info[..4].copy_from_slice(&host.octets());
    let accept: Box<dyn Fn() -> io::Result<Link> + Send> = if host.is_unspecified() {
        let listener = UnixListener::bind_addr(&local_address(&info)?)?;
        Box::new(move || Ok(Link::new(listener.accept()?.0)))
    } else {
        let listener = TcpListener::bind((host, 0))?;
        info[4..6].copy_from_slice(&listener.local_addr()?.port().to_be_bytes());
        Box::new(move || Link::over_network(listener.accept()?.0))
    };
    let hash = hash(&info);
    info[HASH_AT..].copy_from_slice(&hash.to_be_bytes());
    thread::Builder::new().name("hccl-hub".into()).spawn(move || serve(admit(accept)?))?;
    Ok(info)
}

pub fn connect(info: &RootInfo) -> io::Result<Link> {
    if info[HASH_AT..] != hash(info).to_be_bytes() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    match Ipv4Addr::new(info[0], info[1], info[2], info[3]) {
        Ipv4Addr::UNSPECIFIED => UnixStream::connect_addr(&local_address(info)?).map(Link::new),
        host => Link::over_network(TcpStream::connect((host, u16::from_be_bytes([info[4], info[5]])))?),
    }
}

fn next_message(link: &mut Link) -> io::Result<Message> {
    link.receive(Instant::now() + FOREVER)?.ok_or(io::ErrorKind::TimedOut.into())
}

/// Returns a link to each rank, in order. The listener closes, since root info is good for one communicator.
fn admit(accept: impl Fn() -> io::Result<Link>) -> io::Result<Vec<Link>> {
    let mut arrived: Vec<([usize; 4], Link)> = Vec::new();
    let mut verdict = Ok(Vec::new());
    while verdict.is_ok() && arrived.first().is_none_or(|([ranks, ..], _)| arrived.len() < *ranks) {
        let mut link = accept()?;
        let hello @ [ranks, rank, card, host] = next_message(&mut link)?.words;
        let clash =
            arrived.iter().find(|([n, r, c, h], _)| *n != ranks || *r == rank || (*c, *h) == (card, host));
        if let Some(([n, r, c, _], _)) = clash {
            verdict = Err(format!(
                "rank {rank} of {ranks} on card {card} clashes with rank {r} of {n} on card {c}"
            ));
        }
        arrived.push((hello, link));
    }
    drop(accept);
    arrived.sort_by_key(|([_, rank, ..], _)| *rank);
    let mut links: Vec<Link> = arrived.into_iter().map(|(_, link)| link).collect();
    let replies = vec![verdict.clone(); links.len()];
    answer(&mut links, replies)?;
    verdict.map(|_| links).map_err(io::Error::other)
}

fn serve(mut links: Vec<Link>) -> io::Result<()> {
    loop {
        let requests = links.iter_mut().map(next_message).collect::<io::Result<Vec<_>>>()?;
        let replies = match collective::combine(&requests) {
            Ok(results) => results.into_iter().map(Ok).collect(),
            Err(problem) => vec![Err(problem); links.len()],
        };
        answer(&mut links, replies)?;
    }
}

/// Rank 0 hears last: the hub lives in its process, which may exit as soon as it has its answer.
fn answer(links: &mut [Link], replies: Vec<Result<Vec<Vec<u8>>, String>>) -> io::Result<()> {
    links.iter_mut().zip(replies).rev().try_for_each(|(link, reply)| link.send(&Message::reply(reply)))
}
