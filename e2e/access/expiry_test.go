package access_test

import (
	"crypto/x509"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/rankmesh/rankmesh/internal/testing/certtest"
	"github.com/rankmesh/rankmesh/server"
)

func TestExpiryIsReported(t *testing.T) {
	ca := certtest.New(t)
	endpoint := "https://" + startGuardedEtcd(t, ca.Issue())
	now := time.Now().Truncate(time.Second)
	ending := func(left time.Duration) certtest.Edit {
		return func(c *x509.Certificate) { c.NotAfter = now.Add(left) }
	}
	own, forEtcd := ca.Issue(ending(10*time.Minute)), ca.Issue(ending(5*time.Hour))
	log, err := os.Create(certtest.File(t, ""))
	must(t, err)
	defer log.Close()
	registry := prometheus.NewRegistry()
	startJob(t, endpoint, "train", 1, func(_ int, cfg *server.Config) {
		cfg.TLS, cfg.EtcdTLS, cfg.Metrics, cfg.Logger = tlsOf(own), tlsOf(forEtcd), registry, slog.New(slog.NewTextHandler(log, nil))
		cfg.EtcdUser, cfg.EtcdPasswordFile, cfg.Prefix = "train", certtest.File(t, "train password"), "/team"
	})
	eventually(t, func() bool {
		text, err := os.ReadFile(log.Name())
		must(t, err)
		return strings.Contains(string(text), "expires soon") && strings.Contains(string(text), own.Cert)
	})

	expect := func(certificate string, want time.Duration) {
		t.Helper()
		families, err := registry.Gather()
		must(t, err)
		var got time.Duration
		for _, family := range families {
			for _, m := range family.GetMetric() {
				if family.GetName() == "rankmesh_certificate_expiry_timestamp_seconds" && m.GetLabel()[0].GetValue() == certificate {
					got = time.Unix(int64(m.GetGauge().GetValue()), 0).Sub(now)
				}
			}
		}
		if got != want {
			t.Errorf("%s has %v left, want %v", certificate, got, want)
		}
	}
	expect("tls", 10*time.Minute)
	expect("etcd_tls", 5*time.Hour)
	certtest.Rotate(t, own, ca.Issue(ending(7*time.Hour)))
	expect("tls", 7*time.Hour)
}
