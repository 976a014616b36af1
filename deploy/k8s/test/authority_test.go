//go:build cluster

package test

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

// TestNewAuthority replaces the authorities of the ranks and of etcd under a running job, as docs/security.md says.
func TestNewAuthority(t *testing.T) {
	skipIfShort(t)
	n := newNamespace(t)
	n.step("install")
	j := n.install("train", example(steps, slow), "replicas=3,minReplicas=2")
	at := j.trains(3, progress{})
	etcd := j.full + "-etcd-0"
	untouched := [2]string{j.container(j.pod(0)), j.container(etcd)}

	type files = map[string][]byte
	var both, renewed, alone []files
	secrets := []string{j.full + "-tls", j.full + "-etcd-tls"}
	for _, secret := range secrets {
		next := certtest.New(t).Issue(func(c *x509.Certificate) {
			for _, name := range []string{"%s.%s.svc", "%s-etcd.%s.svc", "*.%s-etcd-members.%s.svc"} {
				c.DNSNames = append(c.DNSNames, fmt.Sprintf(name, j.full, j.name))
			}
		})
		both = append(both, files{"ca.crt": []byte(read(t, j.secret(secret)+"/ca.crt") + read(t, next.CA))})
		renewed = append(renewed, files{"tls.crt": []byte(read(t, next.Cert)), "tls.key": []byte(read(t, next.Key))})
		alone = append(alone, files{"ca.crt": []byte(read(t, next.CA))})
	}
	for i, change := range []struct {
		what         string
		data         []files
		etcdRestarts int
	}{{"trust both authorities", both, 1}, {"replace the certificates", renewed, 1}, {"drop the old authorities", alone, 2}} {
		n.step(change.what)
		for k, secret := range secrets {
			patch, _ := json.Marshal(map[string]files{"data": change.data[k]}) // bytes always encode
			j.must("kubectl", "patch", "secret", secret, "--patch-file", j.file(string(patch)))
		}
		// The kubelet brings a changed pod's files up to date at once, and others' within minutes.
		j.must("kubectl", "annotate", "pods", "--all", "--overwrite", fmt.Sprint("change=", i))
		j.await("etcd to restart", func() error {
			if got := strings.Count(j.must("kubectl", "logs", etcd), "restarting etcd"); got != change.etcdRestarts {
				return fmt.Errorf("it has restarted %d times, want %d", got, change.etcdRestarts)
			}
			return nil
		})
		j.must("kubectl", "delete", "pod", j.pod(2))
		at = j.trains(3, at)
	}
	equal(t, "the other containers", [2]string{j.container(j.pod(0)), j.container(etcd)}, untouched)
	if !strings.Contains(j.metrics(0), `rankmesh_certificate_expiry_timestamp_seconds{certificate="tls"}`) {
		t.Error("the rank does not export its certificate's end")
	}
	n.step("done")
}
