package certs

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"log/slog"
	"slices"
	"time"
)

const (
	longestNotice = 30 * 24 * time.Hour
	checkInterval = 10 * time.Second
	warnInterval  = time.Hour
)

// An expiring certificate is the first of a Source's to end, and its file.
type expiring struct {
	*x509.Certificate
	path string
}

func byEnd(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

// firstToExpire looks at our certificate, its intermediates and its authority.
// A bundle's other authorities do not count: an old one may stay there. If
// none of them signed ours, the one that lasts longest counts.
func (s *Source) firstToExpire() (expiring, bool) {
	m := s.current()
	own, authorities := parseAll(m.text[certFile]), parseAll(m.text[caFile])
	var needed []expiring
	for _, c := range own {
		needed = append(needed, expiring{c, s.files.Cert})
	}
	signers := slices.DeleteFunc(slices.Clone(authorities), func(ca *x509.Certificate) bool {
		return len(own) == 0 || own[len(own)-1].CheckSignatureFrom(ca) != nil
	})
	if len(signers) > 0 {
		authorities = signers
	}
	if len(authorities) > 0 {
		needed = append(needed, expiring{slices.MaxFunc(authorities, byEnd), s.files.CA})
	}
	if len(needed) == 0 {
		return expiring{}, false
	}
	return slices.MinFunc(needed, func(a, b expiring) int { return byEnd(a.Certificate, b.Certificate) }), true
}

// parseAll skips what is no certificate, as a certificate pool does.
func parseAll(text string) (all []*x509.Certificate) {
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if c, err := x509.ParseCertificate(block.Bytes); err == nil {
			all = append(all, c)
		}
	}
	return all
}

// Expiry returns when new connections will begin to fail unless the files
// change. It returns false if they hold no certificate.
func (s *Source) Expiry() (time.Time, bool) {
	first, ok := s.firstToExpire()
	if !ok {
		return time.Time{}, false
	}
	return first.NotAfter, true
}

// WarnOfExpiry logs once an hour in the last quarter of a certificate's life
// (30 days at most), and from its end on. It returns when ctx ends. Automatic
// issuers renew with a third of the life left, and so cause no warning.
func (s *Source) WarnOfExpiry(ctx context.Context, logger *slog.Logger) {
	var lastMessage string
	var lastTime time.Time
	for {
		if c, ok := s.firstToExpire(); ok {
			left := time.Until(c.NotAfter)
			level, message := slog.LevelWarn, "a certificate expires soon: renew it, or no rank can join or reform after that"
			if left < 0 {
				level, message = slog.LevelError, "a certificate has expired: no rank can join or reform until it is renewed"
			}
			due := left < min(c.NotAfter.Sub(c.NotBefore)/4, longestNotice)
			if due && (message != lastMessage || time.Since(lastTime) >= warnInterval) {
				logger.Log(ctx, level, message, "file", c.path, "subject", c.Subject.String(), "expiry", c.NotAfter.Format(time.RFC3339))
				lastMessage, lastTime = message, time.Now()
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkInterval):
		}
	}
}
