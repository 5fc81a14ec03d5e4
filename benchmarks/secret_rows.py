"""More model-written forms of secrets that the rules were tuned on, and the made-up values that fill a row."""

import base64
import random
import string
from urllib.parse import quote

ALNUM = string.ascii_letters + string.digits
WORDS = ["maple", "otter", "harbor", "violet", "comet", "pepper", "falcon", "winter", "mango", "cobalt", "walrus"]

# Each row is the kind of value, a space, then the text; § marks where the value goes.
ROWS = [
    # Shell commands
    "openai export OPENAI_API_KEY=§",
    "anthropic ANTHROPIC_API_KEY='§' python run_eval.py --limit 20",
    "aws aws configure set aws_secret_access_key § --profile staging",
    "human PGPASSWORD=§ psql -h db.example.com -U reports -c 'select 1'",
    "plain mysql -h db.example.test -u root -p§ shop < dump.sql",
    "human mysqldump --user=backup --password='§' orders > orders.sql",
    "plain redis-cli -h cache.example.com -a § ping",
    "human docker login registry.example.com -u ci -p '§'",
    "github echo § | docker login registry.example.com -u dana --password-stdin",
    "plain docker run -d -e POSTGRES_PASSWORD=§ -p 5432:5432 postgres:16",
    "human sshpass -p '§' ssh deploy@build.example.com uptime",
    "plain curl -s -u admin:§ https://search.example.com:9200/_cat/indices",
    "key curl -H 'X-Api-Key: §' https://api.example.com/v2/orders",
    'jwt curl -X POST https://api.example.com/jobs -H "Authorization: Bearer §" -d @job.json',
    "human kubectl create secret generic db --from-literal=username=app --from-literal=password='§'",
    "plain helm upgrade cache ./chart --set auth.password=§ --wait",
    "hf hf auth login --token §",
    "pypi twine upload -u __token__ -p § dist/*",
    "hex40 wandb login §",
    "vault vault login §",
    "key gh secret set DEPLOY_TOKEN --body § --repo acme/site",
    "azure az login --service-principal -u $APP_ID -p § --tenant example.com",
    "human echo '§' | sudo -S systemctl restart nginx",
    "human echo 'deploy:§' | chpasswd",
    "plain keytool -list -keystore release.jks -storepass §",
    "plain openssl pkcs12 -export -in site.crt -inkey site.key -out site.p12 -passout pass:§",
    'key $env:SEARCH_API_KEY = "§"',
    'human $pw = ConvertTo-SecureString "§" -AsPlainText -Force',
    "human sqlcmd -S sql.example.test -U sa -P '§' -Q 'SELECT @@VERSION'",
    "hex40 mvn verify sonar:sonar -Dsonar.token=§ -DskipTests",
    "hex64 heroku config:set SECRET_KEY_BASE=§ -a shop-staging",
    "human terraform apply -var 'db_password=§' -auto-approve",
    # Command output and environment dumps
    "aws AWS_REGION=eu-west-1\nAWS_SECRET_ACCESS_KEY=§\nSHLVL=2",
    "long AWS_SESSION_TOKEN=§\nLANG=C.UTF-8",
    "human DB_USER=shop\nDB_PASS=§\nDB_PORT=5432",
    'gitlab declare -x GITLAB_TOKEN="§"',
    "hex32 DD_SITE=metrics.example.com\nDD_API_KEY=§",
    "b64 APP_ENV=production\nAPP_KEY=base64:§",
    "phrase BORG_PASSPHRASE=§",
    "hex64 # rotated in March\nJWT_SECRET=§\nJWT_TTL=3600",
    "plain MYSQL_PWD=§",
    "webhook STRIPE_WEBHOOK_SECRET=§",
    "hex32 TWILIO_AUTH_TOKEN=§",
    "key ./deploy/.env.prod:14:MEILI_MASTER_KEY=§",
    "human -SMTP_PASSWORD=§\n+SMTP_PASSWORD=${SMTP_PASSWORD}",
    "key environ({'TERM': 'xterm', 'COHERE_API_KEY': '§', 'TZ': 'UTC'})",
    'plain "Env": [\n    "RABBITMQ_DEFAULT_USER=app",\n    "RABBITMQ_DEFAULT_PASS=§"\n]',
    "key app  4121  0.3  1.1 node worker.js --queue mail --api-key §",
    "github $ gh auth token\n§",
    "plain $ cat /run/secrets/db_password\n§",
    "hex64 $ echo $SESSION_SECRET\n§",
    "vault Key               Value\n---               -----\ntoken             §\ntoken_duration    768h",
    "key [Note] A temporary password is generated for root@localhost: §",
    'human   + administrator_login_password = "§"',
    "key     Environment:\n      LOG_LEVEL:    info\n      ADMIN_TOKEN:  §",
    "github protocol=https\nhost=git.example.com\nusername=dana\npassword=§",
    # Config files
    "human production:\n  adapter: postgresql\n  username: shop\n  password: §\n  pool: 5",
    "plain     environment:\n      - GF_SECURITY_ADMIN_PASSWORD=§",
    'human         - name: DB_PASSWORD\n          value: "§"',
    "encoded kind: Secret\ntype: Opaque\ndata:\n  db-password: §",
    "long users:\n- name: admin\n  user:\n    client-key-data: §",
    "key oauth:\n  clientId: dashboard\n  clientSecret: § # staging",
    "human ansible_user: ops\nansible_become_pass: '§'",
    "aws [default]\nregion = us-east-2\naws_secret_access_key = §",
    "human [client]\nuser=backup\npassword=§",
    'key [registry]\ntoken = "§"',
    "human spring.datasource.username=app\nspring.datasource.password=§",
    "npm //registry.example.com/:_authToken=§",
    "plain machine files.example.com login dana password §",
    "plain db.example.com:5432:shop:reports:§",
    "plain bind 0.0.0.0\nrequirepass §\nmaxmemory 2gb",
    'basic {"auths": {"registry.example.com": {"auth": "§"}}}',
    "plain <server><id>releases</id><username>ci</username><password>§</password></server>",
    'key <add key="PaymentApiKey" value="§" />',
    'plain <user username="manager" password="§" roles="manager-gui"/>',
    "b64 [Interface]\nPrivateKey = §\nListenPort = 51820",
    'phrase network={\n    ssid="office"\n    psk="§"\n}',
    'human resource "aws_db_instance" "main" {\n  username = "app"\n  password = "§"\n}',
    "key ENV LICENSE_SERVER_TOKEN §",
    'key [Service]\nEnvironment="AGENT_SECRET=§"',
    'key {"mcpServers": {"search": {"command": "npx", "env": {"SEARCH_API_KEY": "§"}}}}',
    'b64 "Jwt": {\n  "Issuer": "auth.example.com",\n  "SigningKey": "§"\n}',
    "long -----BEGIN OPENSSH PRIVATE" + " KEY-----\n§\n-----END OPENSSH PRIVATE KEY-----",
    'hex32 proxy_set_header X-Internal-Token "§";',
    "plain signingConfigs {\n    release {\n        storePassword '§'\n    }\n}",
    "human username,password,role\ndana,§,admin",
    # Source code
    'openai client = OpenAI(api_key="§", timeout=30)',
    "django SECRET_KEY = '§'",
    'human conn = psycopg2.connect(host="db.example.com", user="etl", password="§")',
    'human smtp.login("alerts@example.com", "§")',
    'human requests.get(url, auth=("admin", "§"), timeout=5)',
    'key token = os.environ.get("SERVICE_TOKEN", "§")',
    'hf os.environ["HF_TOKEN"] = "§"',
    'hex32 app.config["SECRET_KEY"] = "§"',
    "stripe const stripe = require('stripe')('§');",
    "google const config = { apiKey: '§', authDomain: 'app.example.com' };",
    "phrase const secret = process.env.JWT_SECRET || '§';",
    "human await page.fill('#password', '§');",
    "key const accessToken: string = '§';",
    'hex64 var signingSecret = []byte("§")',
    'key apiToken := "§"',
    'plain rdb := redis.NewClient(&redis.Options{Addr: "cache.example.com:6379", Password: "§"})',
    'human private static final String DB_PASSWORD = "§";',
    'human dataSource.setPassword("§");',
    'human var login = new NetworkCredential("svc_print", "§");',
    'key const API_KEY: &str = "§";',
    "human define( 'DB_PASSWORD', '§' );",
    "human 'username' => 'forge',\n'password' => '§',",
    'plain #define WIFI_PASSWORD "§"',
    "human CREATE USER 'app'@'%' IDENTIFIED BY '§';",
    "human ALTER ROLE reports WITH LOGIN PASSWORD '§';",
    "hex32 Mailer.configure { |c| c.api_key = '§' }",
    # HTTP traces
    "key > GET /v1/me HTTP/2\n> Host: api.example.com\n> authorization: Bearer §\n> accept: */*",
    "basic GET /admin HTTP/1.1\r\nAuthorization: Basic §\r\n\r\n",
    "hex40 Authorization: Token §",
    "key < Set-Cookie: sessionid=§; HttpOnly; Path=/; Secure",
    "jwt Cookie: theme=dark; auth_token=§; lang=en",
    "gitlab PRIVATE-TOKEN: §",
    "hex32 Ocp-Apim-Subscription-Key: §",
    "key grant_type=client_credentials&client_id=billing&client_secret=§&scope=read",
    "quoted POST /login HTTP/1.1\n\nemail=dana%40example.com&password=§&remember=1",
    'jwt {"access_token":"§","token_type":"Bearer","expires_in":3599}',
    'key {"expires_in": 900, "refresh_token": "§"}',
    'uuid {"name": "X-Auth-Token", "value": "§"}',
    "key send: b'GET /items HTTP/1.1\\r\\nx-api-key: §\\r\\nAccept: */*\\r\\n\\r\\n'",
    # URLs and connection strings
    "plain DATABASE_URL=postgres://shop:§@db.example.com:5432/shop",
    "quoted mongodb+srv://app:§@cluster0.example.com/main?retryWrites=true",
    "key Connecting to rediss://:§@cache.example.com:6380/0",
    "plain broker: amqp://worker:§@mq.example.test:5672//",
    "github origin\thttps://x-access-token:§@git.example.com/acme/site.git (fetch)",
    "key Looking in indexes: https://ci:§@packages.example.com/simple",
    "quoted https_proxy=http://dana:§@proxy.example.com:3128",
    "plain jdbc:mysql://db.example.com:3306/crm?user=crm&password=§&useSSL=true",
    "human Server=sql.example.com;Database=Sales;User Id=sa;Password=§;Encrypt=True;",
    "human Driver={ODBC Driver 18};Server=sql.example.test;UID=etl;PWD=§;",
    "b64 DefaultEndpointsProtocol=https;AccountName=media;AccountKey=§;EndpointSuffix=example.com",
    "hex64 https://files.example.com/report.pdf?X-Amz-Expires=3600&X-Amz-Signature=§",
    "google https://maps.example.com/api/geocode/json?address=Oslo&key=§",
    "key Open https://notebook.example.test:8888/lab?token=§ in your browser",
    "key SLACK_WEBHOOK_URL=https://hooks.example.com/services/T04QX7M2A/B05RL9K3C/§",
    "plain host=db.example.com port=5432 user=etl password=§ sslmode=require",
    # JSON-escaped text
    r'key {"role": "tool", "content": "{\"api_key\": \"§\", \"plan\": \"team\"}"}',
    r'human {"stdout": "DB_HOST=db.example.com\nDB_PASSWORD=§\nDEBUG=0\n", "exit_code": 0}',
    r'key {"command": "curl -H \"Authorization: Bearer §\" https://api.example.com/v1/usage"}',
    r'github {"output": "Created a new one:\n§\nIt expires in 30 days."}',
    r'human {"new_string": "database:\n\tuser: app\n\tpassword: \"§\"\n"}',
    r'plain {"dsn": "mysql:\/\/app:§@db.example.com\/shop"}',
    r'human {"SecretString": "{\"username\":\"admin\",\"password\":\"§\"}"}',
    r'long {"private_key": "-----BEGIN PRIVATE' + r' KEY-----\n§\n-----END PRIVATE KEY-----\n"}',
    r'key {"log": "body={\"config\":\"{\\\"client_secret\\\":\\\"§\\\"}\"}"}',
    # Coloured terminal output
    "key \x1b[35m.env\x1b[m:\x1b[32m3\x1b[m:MAIL_\x1b[01;31mAPI_KEY\x1b[m=§",
    'human   \x1b[34;1m"password"\x1b[0m: \x1b[0;32m"§"\x1b[0m,',
    "anthropic \x1b[32m+ANTHROPIC_API_KEY=§\x1b[m",
    "npm \x1b[32m✔\x1b[0m Created \x1b[1m§\x1b[0m",
    "hex32 \x1b[2m09:14:02\x1b[0m \x1b[32mINF\x1b[0m connected \x1b[36mtoken=\x1b[0m§",
    r"human { user: \u001b[32m'app'\u001b[39m, password: \u001b[32m'§'\u001b[39m }",
    "key │ client_id     │ dashboard │\n│ client_secret │ § │",
    # Chat
    "human Hi, I can't log in. My username is dana and my password is §",
    "human I changed my password to § yesterday and now the app rejects it.",
    "key here's the API key: § can you try the import again?",
    "human Use the staging login admin@example.com / § to reproduce it.",
    "plain the wifi password for the guest network is §, all one word",
    "human Agent: What password did you enter?\nCustomer: §",
    "human Your temporary password is **§**. Please change it after you sign in.",
    "hex40 You can use my token `§` for now, I'll revoke it later.",
    "human ssh in as ubuntu, pw §",
    "phrase The passphrase for the backup drive is '§'.",
    "spaced My wallet recovery phrase is: §",
    "human I tried § as the password but it says the account is locked",
    "human Hola, mi contraseña es § y no puedo entrar.",
    "human Benutzer: dana\nPasswort: §",
    "digits I lost my phone. My 2FA backup code is §, can you reset it?",
    "human - **User:** qa_admin\n- **Password:** `§`",
    "uuid Our API key is § and every call has returned 403 since Monday.",
    "plain Please remember that the root password on the build box is §.",
    # Errors
    "openai AuthenticationError: Error code: 401 - Incorrect API key provided: §.",
    "key Error: invalid API key '§' for workspace acme",
    "hex32 401 Client Error: Unauthorized for url: https://api.example.com/v3/quotes?apikey=§",
    "key httpx.LocalProtocolError: Illegal header value b'Bearer §\\n'",
    "gitlab fatal: Authentication failed for 'https://oauth2:§@git.example.com/ops/infra.git/'",
    "jwt TokenExpiredError: jwt expired while verifying §",
    "human ValidationError: Settings(db_user='app', db_password='§', db_port='abc')",
    "plain CalledProcessError: Command '['mongodump', '--username', 'ops', '--password', '§']' returned 1",
    'key level=warn msg="token § has been revoked" service=gateway',
    "telegram ConnectTimeout: https://api.example.com/bot§/sendMessage",
    # Bare vendor tokens
    "github §",
    "fine try this one instead §",
    "anthropic § is the one from the team account",
    "slack The bot is installed (§) but it can't post to #alerts.",
    "stripe We switched to § and payments still fail.",
    "sendgrid notes.txt:7:§",
    "google Is § restricted to our domain?",
    "hf bash: §: command not found",
    "groq keys = ['§']",
    "ocean | staging | § | expires in June |",
    "shopify Copied to clipboard: §",
]


def _makers(rng):
    def run(n, alphabet=ALNUM):
        return "".join(rng.choices(alphabet, k=n))

    def safe(n):
        return run(n - 1, ALNUM + "-_") + run(1)

    def hexes(n):
        return run(n, "0123456789abcdef")

    def digits(n):
        return run(n, string.digits)

    def b64(data):
        return base64.b64encode(data).decode()

    def plain():
        a, b = rng.sample(WORDS, 2)
        return rng.choice([a + digits(2), a.title() + b.title() + digits(1), f"{a}_{b}{digits(3)}", a + b])

    def human():
        a, b = rng.sample(WORDS, 2)
        year = rng.randint(1975, 2025)
        leet = (a.title() + b).replace("o", "0").replace("e", "3").replace("a", "@")
        return rng.choice([f"{a.title()}{year}!", f"{a.title()}@{digits(3)}", f"{a}#{b.title()}7", leet, plain()])

    def jwt():
        parts = ['{"alg":"HS256","typ":"JWT"}', f'{{"sub":"{digits(6)}","exp":17{digits(8)}}}']
        return ".".join([*(base64.urlsafe_b64encode(p.encode()).decode().rstrip("=") for p in parts), safe(43)])

    return {
        "plain": plain,
        "human": human,
        "jwt": jwt,
        "phrase": lambda: "-".join(rng.sample(WORDS, 4)),
        "spaced": lambda: " ".join(rng.choices(WORDS, k=12)),
        "quoted": lambda: quote(human(), safe=""),
        "encoded": lambda: b64(human().encode()),
        "basic": lambda: b64(f"deploy:{human()}".encode()),
        "digits": lambda: digits(8),
        "key": lambda: run(rng.choice([20, 24, 32, 40])),
        "hex32": lambda: hexes(32),
        "hex40": lambda: hexes(40),
        "hex64": lambda: hexes(64),
        "uuid": lambda: "-".join(hexes(n) for n in (8, 4, 4, 4, 12)),
        "b64": lambda: b64(rng.randbytes(32)),
        "long": lambda: b64(rng.randbytes(120)),
        "django": lambda: run(50, string.ascii_lowercase + string.digits + "!@#$%^&*(-_=+)"),
        "aws": lambda: run(40, ALNUM + "+/"),
        "azure": lambda: run(3) + "8Q~" + safe(34),
        "openai": lambda: "sk-proj-" + safe(120),
        "anthropic": lambda: "sk-ant-api03-" + safe(93) + "AA",
        "github": lambda: rng.choice(["ghp_", "gho_", "ghs_"]) + run(36),
        "fine": lambda: f"github_pat_{run(22)}_{run(59)}",
        "gitlab": lambda: "glpat-" + safe(20),
        "hf": lambda: "hf_" + run(34, string.ascii_letters),
        "pypi": lambda: "pypi-" + "AgEIcHlwaS5vcmc" + safe(120),
        "npm": lambda: "npm_" + run(36),
        "vault": lambda: "hvs." + safe(90),
        "stripe": lambda: "sk_live_" + run(48),
        "webhook": lambda: "whsec_" + run(32),
        "google": lambda: "AIza" + safe(35),
        "slack": lambda: f"xoxb-{digits(12)}-{digits(13)}-{run(24)}",
        "sendgrid": lambda: f"SG.{safe(22)}.{safe(43)}",
        "telegram": lambda: f"{digits(10)}:AA{safe(33)}",
        "groq": lambda: "gsk_" + run(52),
        "ocean": lambda: "dop_v1_" + hexes(64),
        "shopify": lambda: "shpat_" + hexes(32),
    }


def filled(rows, seed):
    makers = _makers(random.Random(seed))
    pairs = []
    for row in rows:
        kind, text = row.split(" ", 1)
        secret = makers[kind]()
        pairs.append((text.replace("§", secret), secret))
    return pairs
