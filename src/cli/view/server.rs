//! HTTP: the page's files and its questions, for whoever has the token.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use axum::extract::{Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::viewer::Viewer;
use crate::pipeline::Work;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const MODULES: &[(&str, &str)] = &files![
    "call.js",
    "dom.js",
    "draw.js",
    "flame.js",
    "format.js",
    "function.js",
    "header.js",
    "input.js",
    "main.js",
    "search.js",
    "server.js",
    "span.js",
    "state.js",
    "timeline.js",
    "tracks.js"
];
const OTHER_FILES: [(&str, &str, &str); 3] = [
    ("", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

const HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

pub struct Server {
    listener: TcpListener,
    port: u16,
    token: String,
    /// A browser gets its URL on its command line, which every user can read. So that one works only once.
    ticket: String,
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).context("cannot get random bytes for the page's token")?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

impl Server {
    pub fn bind(port: u16) -> Result<Server> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("cannot listen on port {port} of 127.0.0.1 (give another --port, or none)"))?;
        listener.set_nonblocking(true)?;
        Ok(Server { port: listener.local_addr()?.port(), listener, token: random_token()?, ticket: random_token()? })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/{}/", self.port, self.token)
    }

    pub fn url_for_one_visit(&self) -> String {
        format!("http://127.0.0.1:{}/{}", self.port, self.ticket)
    }

    fn routes(&self) -> Router<Arc<Viewer>> {
        let questions = [
            ("status", question(Viewer::status)),
            ("timeline", question(Viewer::timeline)),
            ("call", question(Viewer::call)),
            ("find", question(Viewer::find_call)),
            ("step", question(Viewer::step)),
            ("code", question(Viewer::code)),
            ("table", question(Viewer::table)),
            ("flame", question(Viewer::flame)),
            ("search", question(Viewer::search)),
            ("function", question(Viewer::function)),
            ("explain", question(Viewer::explain)),
        ];
        let modules = MODULES.iter().map(|&(name, text)| (name, "text/javascript; charset=utf-8", text));
        let file = |(name, kind, text)| (name, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }));
        let home = format!("/{}/", self.token);
        let mut router = Router::new();
        for (name, route) in modules.chain(OTHER_FILES).map(file).chain(questions) {
            router = router.route(&format!("{home}{name}"), route);
        }
        let (to_home, is_used) = (Redirect::to(&home), Arc::new(AtomicBool::new(false)));
        let mend_slash = to_home.clone();
        let admit = move || async move {
            if is_used.swap(true, Ordering::Relaxed) { refusal() } else { to_home.into_response() }
        };
        router
            .route(&format!("/{}", self.token), get(move || async move { mend_slash }))
            .route(&format!("/{}", self.ticket), get(admit))
            .fallback(async || refusal())
            .layer(from_fn(guard))
    }

    /// Goes on until a signal ends the program.
    pub fn serve(self, viewer: Arc<Viewer>) -> Result<()> {
        let routes = self.routes().with_state(viewer);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener =
                tokio::net::TcpListener::from_std(self.listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
            Ok(axum::serve(listener, routes).await?)
        })
    }
}

fn refusal() -> Response {
    (StatusCode::FORBIDDEN, "This recording is private. Open the whole URL that `ptscope view` has printed.\n")
        .into_response()
}

/// Another site can have its own name resolve to 127.0.0.1. The port can be any, since `ssh -L` may change it.
async fn guard(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local = host.is_some_and(|host| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()));
    (HEADERS, if is_local { next.run(request).await } else { refusal() }).into_response()
}

/// The server drops a request's future when the page closes its connection.
struct AbandonOnDrop(Arc<Work>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

/// An error is plain text, for the page to show.
fn question<Q, A>(answer: fn(&Viewer, Q, &Arc<Work>) -> Result<A>) -> MethodRouter<Arc<Viewer>>
where
    Q: DeserializeOwned + Send + 'static,
    A: Serialize + 'static,
{
    get(move |State(viewer): State<Arc<Viewer>>, Query(question): Query<Q>| async move {
        let guard = AbandonOnDrop(Arc::default());
        let work = Arc::clone(&guard.0);
        let answer = move || match answer(&viewer, question, &work) {
            Ok(answer) => Json(answer).into_response(),
            Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")).into_response(),
        };
        let failure = "ptscope has failed at this question; its terminal says where";
        tokio::task::spawn_blocking(answer)
            .await
            .unwrap_or_else(|_| (StatusCode::INTERNAL_SERVER_ERROR, failure).into_response())
    })
}
