//! `grpc.health.v1` with reflection, and a client for it. Service `""` is the server, `rank-N` one rank.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::serve::Listener;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use pypto_common::OrRefuse;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tonic::service::Routes;
use tonic::transport::Endpoint;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::pb::{FILE_DESCRIPTOR_SET, HealthCheckRequest, HealthCheckResponse};

use super::health::{Health, HealthWatch, RankState};
use crate::runtime::block_on;

/// This limit and the next three bound the file descriptors and the memory that probers can take.
pub const MAX_CONNECTIONS: usize = 32;
const MAX_STREAMS: u32 = 100;
const MAX_HEADER_BYTES: u32 = 8 << 10;
const MAX_MESSAGE_BYTES: usize = 1 << 10;

pub async fn serve(mut listener: TcpListener, health: HealthWatch) -> Result<()> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
    };
    let routes =
        Routes::new(HealthServer::new(HealthService { health }).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_MESSAGE_BYTES));
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        let _ = stream.set_nodelay(true);
        connections.retain(|connection| !connection.is_finished());
        // A prober connects anew each time, so it is the oldest connection that gives way.
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
        let connection =
            http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        connections.push_back(tokio::spawn(connection.map(drop)));
    }
}

/// Prints the status of `service`, and fails unless it is serving.
pub fn probe(host: &str, port: u16, service: String, timeout: Duration) -> Result<()> {
    let address = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).context("--host").or_refuse()?;
    let check = async {
        let reply = HealthClient::new(endpoint.connect().await?).check(HealthCheckRequest { service }).await;
        anyhow::Ok(
            reply
                .map_err(|status| anyhow!("{:?}: {}", status.code(), status.message()))?
                .into_inner()
                .status(),
        )
    };
    block_on(async {
        let answer =
            tokio::time::timeout(timeout, check).await.map_err(|_| anyhow!("no answer in {timeout:?}"));
        let status = answer.flatten().with_context(|| format!("cannot probe {address}"))?;
        println!("{}", status.as_str_name());
        ensure!(status == ServingStatus::Serving, "{address} is not serving");
        Ok(())
    })
}

struct HealthService {
    health: HealthWatch,
}

fn status(health: &Health, service: &str) -> ServingStatus {
    let serving = match health.ranks.iter().find(|rank| service == format!("rank-{}", rank.rank)) {
        Some(rank) => rank.state == RankState::Serving,
        None if service.is_empty() => health.ready().is_ok(),
        None => return ServingStatus::ServiceUnknown,
    };
    if serving { ServingStatus::Serving } else { ServingStatus::NotServing }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status(&self.health.borrow(), &request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("the services are \"\" and rank-N")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    /// Streams the current status, and then each change of the status.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let start = (self.health.subscribe(), request.into_inner().service, None);
        let changes = futures_util::stream::unfold(start, async |(mut health, service, last)| {
            let now = status(
                &*health.wait_for(|health| Some(status(health, &service)) != last).await.ok()?,
                &service,
            );
            Some((Ok(HealthCheckResponse { status: now.into() }), (health, service, Some(now))))
        });
        Ok(Response::new(changes.boxed()))
    }
}
