package server

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rankmesh/rankmesh/internal/certs"
)

// watchCertificates reports their expiry in the log and as a metric. Open
// connections outlive it, so the job would notice only at its next epoch.
func (r *localRank) watchCertificates() error {
	for name, source := range map[string]*certs.Source{"tls": r.cfg.certs, "etcd_tls": r.cfg.etcd.Certs} {
		if source == nil {
			continue
		}
		if _, ok := source.Expiry(); !ok {
			continue
		}
		go source.WarnOfExpiry(r.ctx, r.cfg.Logger)
		registry := r.host.Registry()
		if registry == nil {
			continue
		}
		err := registry.Register(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name:        "rankmesh_certificate_expiry_timestamp_seconds",
			Help:        "When the certificate or its authority expires, in Unix time.",
			ConstLabels: prometheus.Labels{"certificate": name},
		}, func() float64 {
			end, _ := source.Expiry() // a Source keeps its last usable files
			return float64(end.Unix())
		}))
		if err != nil {
			return err
		}
	}
	return nil
}
