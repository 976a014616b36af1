package membership

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/rankmesh/rankmesh/internal/etcdembed"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// The user may touch only its job's keys.
func TestEtcdWithPassword(t *testing.T) {
	t.Parallel()
	j := newJob(t, 2, 1, startEtcd(t, etcdembed.Options{}).Endpoint())
	admin, err := clientv3.New(clientv3.Config{Endpoints: j.base.Endpoints, Logger: zap.NewNop()})
	j.expect(err, nil)
	defer admin.Close()
	for _, name := range []string{"root", "trainer"} {
		_, err = admin.UserAdd(j.ctx, name, "right")
		j.expect(err, nil)
		_, err = admin.RoleAdd(j.ctx, name)
		j.expect(err, nil)
		_, err = admin.UserGrantRole(j.ctx, name, name)
		j.expect(err, nil)
	}
	prefix := j.base.keys().job
	_, err = admin.RoleGrantPermission(j.ctx, "trainer", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))
	j.expect(err, nil)
	_, err = admin.AuthEnable(j.ctx)
	j.expect(err, nil)

	for _, j.base.User = range []string{"", "trainer"} {
		j.base.Password = "wrong"
		_, err = Open(j.ctx, j.config("a"))
		j.expect(err, fault.ErrInvalidArgument, j.base.Endpoints[0], "access denied")
	}
	j.base.Password = "right"
	all := j.start("a", "b")
	all[1].leave()
	j.agree(2, "a", all[0].reform())
}
