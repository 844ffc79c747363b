//! Where the ranks of one communicator meet. It ends when any of them leaves.

use std::hash::{BuildHasher, RandomState};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;
use std::{io, process, thread};

use super::collective;
use super::link::{Link, Message};
use crate::runtime::work::FOREVER;

pub type RootInfo = [u8; 4108];

/// The name depends on every byte, so that the info works only if it is relayed whole.
fn address(info: &RootInfo) -> io::Result<SocketAddr> {
    let hash = info.iter().fold(0_u64, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    SocketAddr::from_abstract_name(format!("pypto-standin-{hash:016x}"))
}

pub fn start() -> io::Result<RootInfo> {
    let random = RandomState::new();
    let info = std::array::from_fn(|index| random.hash_one((process::id(), index)) as u8);
    let listener = UnixListener::bind_addr(&address(&info)?)?;
    thread::Builder::new().name("hccl-hub".into()).spawn(move || serve(admit(listener)?))?;
    Ok(info)
}

pub fn connect(info: &RootInfo) -> io::Result<Link> {
    UnixStream::connect_addr(&address(info)?).map(Link::new)
}

fn next_message(link: &mut Link) -> io::Result<Message> {
    link.receive(Instant::now() + FOREVER)?.ok_or(io::ErrorKind::TimedOut.into())
}

/// Returns a link to each rank, in order. The listener closes, since root info is good for one communicator.
fn admit(listener: UnixListener) -> io::Result<Vec<Link>> {
    let mut arrived: Vec<([usize; 4], Link)> = Vec::new();
    let mut verdict = Ok(Vec::new());
    while verdict.is_ok() && arrived.first().is_none_or(|([ranks, ..], _)| arrived.len() < *ranks) {
        let mut link = Link::new(listener.accept()?.0);
        let hello @ [ranks, rank, card, _] = next_message(&mut link)?.words;
        let clash = arrived.iter().find(|([n, r, c, _], _)| *n != ranks || *r == rank || *c == card);
        if let Some(([n, r, c, _], _)) = clash {
            verdict = Err(format!(
                "rank {rank} of {ranks} on card {card} clashes with rank {r} of {n} on card {c}"
            ));
        }
        arrived.push((hello, link));
    }
    drop(listener);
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
