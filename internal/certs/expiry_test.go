package certs_test

import (
	"context"
	"crypto/x509"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rankmesh/rankmesh/internal/certs"
	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

const day = 24 * time.Hour

func lasting(life time.Duration) certtest.Edit {
	return func(c *x509.Certificate) { c.NotBefore, c.NotAfter = time.Now(), time.Now().Add(life) }
}

func TestExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		short, long := certtest.New(t, lasting(5*day)), certtest.New(t, lasting(50*day))
		bundle := certtest.File(t, "")
		certtest.Overwrite(t, bundle, short.Issue().CA, long.Issue().CA)
		bundled := func(f certs.Files) certs.Files { f.CA = bundle; return f }
		for name, c := range map[string]struct {
			files certs.Files
			want  time.Duration
		}{
			"the certificate":         {long.Issue(lasting(9 * day)), 9 * day},
			"its authority":           {bundled(short.Issue(lasting(9 * day))), 5 * day},
			"not another's authority": {bundled(long.Issue(lasting(9 * day))), 9 * day},
			"the last of a bundle":    {certs.Files{CA: bundle}, 50 * day},
		} {
			if end, ok := certtest.Load(t, c.files).Expiry(); !ok || time.Until(end) != c.want {
				t.Errorf("%s: %v left (%v), want %v", name, time.Until(end), ok, c.want)
			}
		}
		if _, ok := certtest.Load(t, certs.Files{}).Expiry(); ok {
			t.Error("the system's authorities have an expiry")
		}
	})
}

func TestWarnOfExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := certtest.New(t)
		files := ca.Issue(lasting(8 * time.Hour))
		log, err := os.Create(certtest.File(t, ""))
		expect(t, err, "")
		defer log.Close()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go certtest.Load(t, files).WarnOfExpiry(ctx, slog.New(slog.NewTextHandler(log, nil)))

		after := func(wait time.Duration, soon, expired int) {
			t.Helper()
			time.Sleep(wait)
			synctest.Wait()
			text, err := os.ReadFile(log.Name())
			expect(t, err, "")
			count := func(s string) int { return strings.Count(string(text), s) }
			if count("expires soon") != soon || count("has expired") != expired || count(files.Cert) != soon+expired {
				t.Fatalf("want %d warnings and %d errors that name the file, got:\n%s", soon, expired, text)
			}
		}
		after(6*time.Hour-time.Minute, 0, 0)
		after(2*time.Minute, 1, 0)
		after(time.Hour, 2, 0)
		after(time.Hour, 2, 1)
		certtest.Rotate(t, files, ca.Issue(lasting(8*time.Hour)))
		after(2*time.Hour, 2, 1)
	})
}
