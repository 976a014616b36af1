package client

import (
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"

	"github.com/rankmesh/rankmesh/server"
)

// Config says how to [Join] a job. A zero field is read from the variable named
// beside it, so the zero Config suits `rankmesh run` and the Helm chart. With
// nothing set at all the process is a world of one and needs no etcd.
// docs/configuration.md has the accepted forms.
type Config struct {
	Job       string   // RANKMESH_JOB
	Etcd      []string // RANKMESH_ETCD, comma-separated
	Size      int      // RANKMESH_SIZE: the ranks that the first epoch waits for
	MinSize   int      // RANKMESH_MIN_SIZE: the fewest to carry on with; default Size
	Name      string   // RANKMESH_NAME: unique in the job; default the host name
	Listen    string   // RANKMESH_LISTEN: host:port; default a free port
	Advertise string   // RANKMESH_ADVERTISE: host or host:port; default the address that reaches etcd
	Node      string   // RANKMESH_NODE: the machine; default the advertised host

	FailureTimeout time.Duration // RANKMESH_FAILURE_TIMEOUT: how long a peer may be silent; default 5 s
	Deployment     string        // RANKMESH_DEPLOYMENT: a finished run is not repeated under the same value
	Algorithms     string        // RANKMESH_ALGORITHMS: forced choices, such as "allreduce=ring"
	RulesFile      string        // RANKMESH_RULES: a table that selects algorithms
	ChunkSize      int           // RANKMESH_CHUNK_SIZE: 8 bytes to 1 MiB

	Prefix           string // RANKMESH_PREFIX: where in etcd the jobs' keys are
	EtcdUser         string // RANKMESH_ETCD_USER
	EtcdPasswordFile string // RANKMESH_ETCD_PASSWORD_FILE
	EtcdTLS          TLS    // RANKMESH_ETCD_TLS_CERT, _KEY, _CA, _SERVER_NAME
	TLS              TLS    // RANKMESH_TLS_CERT, _KEY, _CA, _SERVER_NAME: mutual TLS between ranks
	TokenFile        string // RANKMESH_TOKEN_FILE: under TLS, a token that admits inspection without a certificate

	HealthListen  string // RANKMESH_HEALTH_LISTEN: a plaintext port for probes
	MetricsListen string // RANKMESH_METRICS_LISTEN: serves /metrics over HTTP

	// Debug (RANKMESH_DEBUG) logs everything, and checks at some cost that no
	// send buffer changes while a nonblocking call owns it.
	Debug bool
	// Logger defaults to warnings on standard error.
	Logger *slog.Logger
	// Metrics is given the rank's metrics until it closes.
	Metrics prometheus.Registerer
	// Tracer makes a span for every call, as a child of the span in its context.
	Tracer trace.Tracer
	// Hooks see every call begin and end.
	Hooks []Hook

	_ struct{}
}

// TLS names PEM files in its fields Cert, Key and CA, which are read again for
// every new connection. ServerName, if set, is a name that the other end's
// certificate must bear.
type TLS = server.TLS

func (c Config) server() server.Config {
	return server.Config{
		Job: c.Job, Etcd: c.Etcd, Size: c.Size, MinSize: c.MinSize,
		Name: c.Name, Listen: c.Listen, Advertise: c.Advertise, Node: c.Node,
		FailureTimeout: c.FailureTimeout, Deployment: c.Deployment,
		Algorithms: c.Algorithms, RulesFile: c.RulesFile, ChunkSize: c.ChunkSize,
		Prefix: c.Prefix, EtcdUser: c.EtcdUser, EtcdPasswordFile: c.EtcdPasswordFile,
		EtcdTLS: c.EtcdTLS, TLS: c.TLS, TokenFile: c.TokenFile,
		HealthListen: c.HealthListen, MetricsListen: c.MetricsListen,
		Debug: c.Debug, Logger: c.Logger, Metrics: c.Metrics, Tracer: c.Tracer, Hooks: c.Hooks,
	}
}
