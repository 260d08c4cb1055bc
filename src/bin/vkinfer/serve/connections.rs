//! Accepts connections, closes the idle ones, and lets the busy ones finish at the end.

use std::{future::Future, io, net::TcpListener, sync::Arc, time::Duration};

use anyhow::Result;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutWriter;

use super::{Server, routes};
use crate::terminal;

/// Below the 1024 descriptors that a process usually has. More wait in the system's queue.
const MAX_CONNECTIONS: usize = 900;
const MAX_HEADER_BYTES: usize = 64 << 10;

/// Returns after a signal, once the replies that were under way are complete.
pub async fn serve(listener: TcpListener, server: &Arc<Server>) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let service = TowerToHyperService::new(routes::router(server.clone()));
    let mut http = http1::Builder::new();
    // The wait for the next request's header is what ends an idle connection.
    http.timer(TokioTimer::new()).header_read_timeout(server.timeout).max_buf_size(MAX_HEADER_BYTES);
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let open = GracefulShutdown::new();

    let accepting = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // There may be no descriptor left, until a connection ends.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            // A token is not held back for the next one.
            let _ = stream.set_nodelay(true);
            let mut stream = TimeoutWriter::new(stream);
            stream.set_timeout(Some(server.timeout));
            let connection = open.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service.clone()));
            tokio::spawn(async move {
                // Its error is a client that hung up, or sent no HTTP.
                let _ = connection.await;
                drop(place);
            });
        }
    };
    let signal = next_signal()?;
    tokio::select! {
        () = accepting => {}
        () = signal => {}
    }
    drop(listener);
    let signal = next_signal()?;
    terminal::note("finishing the requests that are under way; another signal ends them");
    tokio::select! {
        () = open.shutdown() => {}
        () = signal => {}
    }
    Ok(())
}

/// SIGTERM or Ctrl-C, from now on.
#[cfg(unix)]
fn next_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(windows)]
fn next_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
    })
}
