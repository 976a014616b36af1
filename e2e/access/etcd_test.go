package access_test

import (
	"context"
	"net/url"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/rankmesh/rankmesh/internal/backend"
	"github.com/rankmesh/rankmesh/internal/certs"
	"github.com/rankmesh/rankmesh/internal/testing/certtest"
	"github.com/rankmesh/rankmesh/server"
)

// startGuardedEtcd starts an etcd that demands a client certificate and a
// password. The user "train" is confined to /team/train/.
func startGuardedEtcd(t *testing.T, files certs.Files) string {
	cfg := embed.NewConfig()
	cfg.Dir, cfg.UnsafeNoFsync, cfg.EnableGRPCGateway, cfg.BcryptCost = t.TempDir(), true, false, 4
	cfg.TickMs, cfg.ElectionMs = 10, 100
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())
	cfg.ListenPeerUrls, cfg.ListenClientUrls = nil, []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}
	cfg.AdvertiseClientUrls = cfg.ListenClientUrls
	info := &cfg.ClientTLSInfo
	info.CertFile, info.KeyFile, info.TrustedCAFile, info.ClientCertAuth = files.Cert, files.Key, files.CA, true
	etcd, err := embed.StartEtcd(cfg)
	must(t, err)
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()

	endpoint := etcd.Clients[0].Addr().String()
	admin, err := clientv3.New(clientv3.Config{
		Endpoints: []string{endpoint}, Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithTransportCredentials(certtest.Load(t, files).Client())},
	})
	must(t, err)
	defer admin.Close()
	ctx := testContext(t)
	for _, user := range []string{"root", "train"} {
		_, err = admin.RoleAdd(ctx, user)
		must(t, err)
		_, err = admin.UserAdd(ctx, user, user+" password")
		must(t, err)
		_, err = admin.UserGrantRole(ctx, user, user)
		must(t, err)
	}
	const keys = "/team/train/"
	_, err = admin.RoleGrantPermission(ctx, "train", keys, clientv3.GetPrefixRangeEnd(keys), clientv3.PermissionType(clientv3.PermReadWrite))
	must(t, err)
	_, err = admin.AuthEnable(ctx)
	must(t, err)
	return endpoint
}

func TestEtcdWithTLSAndPassword(t *testing.T) {
	ca := certtest.New(t)
	endpoint := "https://" + startGuardedEtcd(t, ca.Issue())
	files, password := ca.Issue(), certtest.File(t, "train password\n")
	right := func(_ int, cfg *server.Config) {
		cfg.EtcdTLS, cfg.EtcdUser, cfg.EtcdPasswordFile, cfg.Prefix = tlsOf(files), "train", password, "/team"
	}
	startJob(t, endpoint, "train", 2, right).next().next()

	for cause, spoil := range map[string]func(*server.Config){
		"authentication failed": func(cfg *server.Config) { cfg.EtcdPasswordFile = certtest.File(t, "wrong") },
		"permission denied":     func(cfg *server.Config) { cfg.Job = "other" },
		"access denied":         func(cfg *server.Config) { cfg.EtcdUser, cfg.EtcdPasswordFile = "", "" },
		"unknown authority":     func(cfg *server.Config) { cfg.EtcdTLS.CA = certtest.New(t).Issue().CA },
		"not elsewhere":         func(cfg *server.Config) { cfg.EtcdTLS.ServerName = "elsewhere" },
	} {
		cfg := configFor(endpoint, "train", 2, 7)
		right(0, &cfg)
		spoil(&cfg)
		t.Run(cause, func(t *testing.T) {
			// A bad handshake is retried to the deadline, so allow more time only if needed.
			var err error
			for patience := 300 * time.Millisecond; patience < time.Minute; patience *= 4 {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				var r backend.Rank
				r, err = server.Open(ctx, cfg)
				cancel()
				if err == nil {
					t.Fatal("etcd let the rank in", r.Close())
				}
				if strings.Contains(err.Error(), cause) {
					return
				}
			}
			t.Errorf("got %v", err)
		})
	}
}
