"""Model-written forms of secrets, on which the rules were tuned. Every value is made up."""

import base64
import random
import re
import string

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "b": string.ascii_letters + string.digits + "+/",
    "d": string.digits,
    "h": "0123456789abcdef",
    "l": string.ascii_lowercase + string.digits,
    "u": string.ascii_letters + string.digits + "-_",
    "U": string.ascii_uppercase + "234567",
}
WORDS = ["maple", "otter", "winter", "biscuit", "falcon", "harbor", "pepper", "tulip", "rocket", "willow", "mango"]

# <a32> is 32 characters of alphabet "a"; <w> is a word, <W> a capitalised one and <1> one with digits for vowels.
KINDS = {
    "key": "<a32>",
    "long": "<u48>",
    "short": "<a16>",
    "hex": "<h32>",
    "hex40": "<h40>",
    "hex64": "<h64>",
    "b64": "<b42>A=",
    "uuid": "<h8>-<h4>-4<h3>-a<h3>-<h12>",
    "pw": "<W><W><d2>",
    "bang": "<W>20<d2>!",
    "lower": "<w><d3>",
    "leet": "<1>_<1>",
    "sym": "<W>#<d2>$<w>",
    "at": "<W>@<d4>",
    "words": "<w><w>",
    "dashed": "<w>-<w>-<w>-<d2>",
    "phrase": "<w> <w> <w> <w>",
    "escaped": "<W>%40<d3>%21",
    "aws": "<b40>",
    "sts": "IQoJb3JpZ2luX2Vj<b160>",
    "azure": "<b85>A==",
    "entra": "<a3>8Q~<u34>",
    "openai": "sk-proj-<u96>",
    "anthropic": "sk-ant-api03-<u93>AA",
    "github": "ghp_<a36>",
    "actions": "ghs_<a36>",
    "fine": "github_pat_11<a20>_<a59>",
    "gitlab": "glpat-<u20>",
    "slack": "xoxb-<d12>-<d13>-<a24>",
    "stripe": "sk_live_<a48>",
    "whsec": "whsec_<a32>",
    "google": "AIzaSy<u33>",
    "oauth": "ya29.a0<u110>",
    "sendgrid": "SG.<u22>.<u43>",
    "hf": "hf_<a34>",
    "npm": "npm_<a36>",
    "pypi": "pypi-AgEIcHlwaS5vcmc<u90>",
    "vault": "hvs.<u90>",
    "docker": "dckr_pat_<u27>",
    "shopify": "shpat_<h32>",
    "telegram": "<d10>:AA<u33>",
    "groq": "gsk_<a52>",
    "jwt": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI<a48>.<u43>",
    "pem": "<b64>",
    "totp": "<U32>",
}
ENCODED = {"basic": "deploy:<W><d4>", "encoded": "<W><W><d2>"}

# The secret goes between « and », given as a name from KINDS or ENCODED (base64), or as a pattern.
FORMS = [
    # Shell commands
    "$ export OPENAI_API_KEY=«openai»",
    "export AWS_SECRET_ACCESS_KEY='«aws»' && terraform plan",
    "PGPASSWORD=«lower» psql -h db.example.test -U app -c 'select 1'",
    "mysql -h db.example.test -u root -p«pw» orders < dump.sql",
    "curl -s -u admin:«bang» https://search.example.test:9200/_cat/indices",
    'curl -H "Authorization: Bearer «long»" https://api.example.com/v1/me',
    "curl -X POST -H 'x-api-key: «key»' -d @body.json https://api.example.com/v2/jobs",
    "docker login registry.example.com -u ci -p «short»",
    'echo "«docker»" | docker login -u builder --password-stdin',
    "docker run -d -e POSTGRES_PASSWORD=«words» -p 5432:5432 postgres:16",
    "redis-cli -h cache.example.test -a «leet» ping",
    "sshpass -p '«sym»' ssh deploy@web1.example.test uptime",
    "kubectl create secret generic db --from-literal=user=app --from-literal=password=«pw»",
    "helm upgrade grafana ./chart --set adminPassword=«dashed» --wait",
    "aws configure set aws_secret_access_key «aws»",
    "az login --service-principal -u $APP_ID -p «entra» --tenant $TENANT",
    "twine upload -u __token__ -p «pypi» dist/*",
    "python sync.py --api-key «hex» --region eu --dry-run",
    "mongosh --host mongo.example.test --username ops --password «at»",
    "keytool -list -keystore release.jks -storepass «lower»",
    "mvn sonar:sonar -Dsonar.token=«hex40» -DskipTests",
    '$env:SERVICE_TOKEN = "«key»"',
    '$p = ConvertTo-SecureString "«bang»" -AsPlainText -Force',
    "echo 'deploy:«pw»' | sudo chpasswd",
    "gh secret set DEPLOY_KEY --body «long»",
    # Command output and environment dumps
    "HOME=/home/app\nANTHROPIC_API_KEY=«anthropic»\nLANG=C.UTF-8",
    "DB_USER=shop\nDB_PASS=«leet»\nDB_PORT=5432",
    "NODE_ENV=production\nJWT_SECRET=«hex64»\nPORT=3000",
    "AWS_REGION=eu-west-1\nAWS_SESSION_TOKEN=«sts»",
    'declare -x TWILIO_AUTH_TOKEN="«hex»"',
    "APP_NAME=Shop\nAPP_KEY=base64:«b64»\nAPP_DEBUG=false",
    "SMTP_PASSWORD=«sym»  # rotate in March",
    "environ({'SHELL': '/bin/bash', 'WANDB_API_KEY': '«hex40»', 'TERM': 'xterm'})",
    '"Env": [\n  "MYSQL_ROOT_PASSWORD=«pw»",\n  "MYSQL_DATABASE=app"\n]',
    "    Environment:\n      BROKER_USER:      worker\n      BROKER_PASSWORD:  «short»",
    "./deploy/.env.prod:14:MAILER_KEY=«key»",
    "-PAYMENT_SECRET=\n+PAYMENT_SECRET=«long»\n PAYMENT_MODE=live",
    "Key         Value\n---         -----\npassword    «dashed»\nusername    reporting",
    "Unseal Key 1: «b64»\n\nVault initialized with 1 key share.",
    "[Note] A temporary password is generated for root@localhost: «sym»",
    "protocol=https\nhost=git.example.com\nusername=sam\npassword=«hex40»",
    "| name | value |\n| --- | --- |\n| region | eu |\n| client_secret | «key» |",
    # Configuration files
    "database:\n  host: db.example.test\n  user: app\n  password: «words»\n  pool: 5",
    "environment:\n  - RABBITMQ_DEFAULT_USER=app\n  - RABBITMQ_DEFAULT_PASS=«lower»",
    'env:\n  - name: API_TOKEN\n    value: "«key»"',
    "kind: Secret\ntype: Opaque\ndata:\n  db-password: «encoded»",
    "users:\n- name: admin\n  user:\n    token: «jwt»",
    "backup:\n  passphrase: '«phrase»'\n  keep: 7",
    '{"clientId": "portal", "clientSecret": "«entra»", "scope": "read"}',
    '{"auths": {"registry.example.com": {"auth": "«basic»"}}}',
    '{"Credentials": {"SecretAccessKey": "«aws»", "Expiration": "2025-03-01T10:00:00Z"}}',
    "[default]\nregion = us-east-1\naws_secret_access_key = «aws»",
    '[registry]\ntoken = "«key»"',
    "spring.datasource.username=app\nspring.datasource.password=«at»",
    "<server><id>releases</id><username>ci</username><password>«pw»</password></server>",
    '<add key="PaymentApiKey" value="«uuid»" />',
    'resource "aws_db_instance" "main" {\n  username = "app"\n  password = "«sym»"\n}',
    "//npm.example.com/:_authToken=«uuid»",
    "machine git.example.com login sam password «short»",
    "$ cat ~/.pgpass\ndb.example.test:5432:orders:app:«pw»",
    "bind 0.0.0.0\nrequirepass «dashed»\nmaxmemory 2gb",
    "[Interface]\nPrivateKey = «b64»\nListenPort = 51820",
    "FROM node:20\nENV LICENSE_SECRET «key»\nRUN npm ci",
    'network={\n  ssid="office"\n  psk="«bang»"\n}',
    "-----BEGIN RSA PRIVATE KEY-----\n«pem»\n<b64>\n<b22>==\n-----END RSA PRIVATE KEY-----",
    "$ head -3 id_ed25519\n-----BEGIN OPENSSH PRIVATE KEY-----\n<b70>\n«pem»",
    # Source code
    'client = OpenAI(api_key="«openai»", timeout=30)',
    "SECRET_KEY = '«<l12>!<l9>(<l8>^<l18>»'",
    'conn = psycopg2.connect(host="db.example.test", user="etl", password="«lower»")',
    'token = os.environ.get("SERVICE_TOKEN", "«hex40»")',
    'os.environ["SEARCH_API_KEY"] = "«key»"',
    'smtp.login("alerts@example.com", "«bang»")',
    'requests.get(url, auth=("admin", "«pw»"), timeout=10)',
    '    12\tAPI_SECRET: str = "«long»"',
    "const stripe = require('stripe')('«stripe»');",
    "const mailer = createTransport({ auth: { user: 'bot@example.com', pass: '«leet»' } });",
    "const signingSecret = process.env.SIGNING_SECRET || '«dashed»';",
    "await page.fill('#password', '«at»');",
    'apiToken := "«hex40»"',
    'req.Header.Set("Authorization", "Bearer «key»")',
    'private static final String DB_PASSWORD = "«sym»";',
    "define('DB_PASSWORD', '«pw»');",
    "'secret' => '«aws»',",
    'const API_KEY: &str = "«hex»";',
    '#define WIFI_PASSWORD "«words»"',
    "CREATE USER 'report'@'%' IDENTIFIED BY '«bang»';",
    "ALTER ROLE app WITH LOGIN PASSWORD '«leet»';",
    # HTTP traces
    "> GET /v1/orders HTTP/2\n> Host: api.example.com\n> authorization: Bearer «jwt»\n> accept: */*",
    "GET /admin HTTP/1.1\r\nHost: example.test\r\nAuthorization: Basic «basic»\r\n\r\n",
    "< HTTP/1.1 302 Found\n< Set-Cookie: sessionid=«<l32>»; HttpOnly; Path=/",
    "Cookie: theme=dark; auth_token=«hex40»; lang=en",
    "Ocp-Apim-Subscription-Key: «hex»\nContent-Type: application/json",
    "grant_type=client_credentials&client_id=portal&client_secret=«key»&scope=read",
    "POST /login HTTP/1.1\n\nusername=sam%40example.com&password=«escaped»&remember=1",
    '200 OK {"token_type":"bearer","expires_in":3600,"refresh_token":"«long»"}',
    "DEBUG request headers: {'Accept': '*/*', 'Authorization': 'Token «hex40»'}",
    # URLs and connection strings
    "DATABASE_URL=postgresql://app:«pw»@db.example.test:5432/orders",
    "connecting to mongodb+srv://ops:«escaped»@cluster.example.test/main?retryWrites=true",
    "transport: redis://:«short»@cache.example.test:6379/0",
    "origin\thttps://oauth2:«gitlab»@git.example.com/team/app.git (fetch)",
    "Looking in indexes: https://ci:«key»@pypi.example.com/simple",
    "jdbc:mysql://db.example.test:3306/crm?user=crm&password=«lower»&useSSL=true",
    "Server=sql.example.test;Database=Billing;User Id=sa;Password=«at»;Encrypt=True",
    "DefaultEndpointsProtocol=https;AccountName=logs;AccountKey=«azure»;EndpointSuffix=example.test",
    '"GET /v1/forecast?city=Oslo&apikey=«hex» HTTP/1.1" 200 512',
    "https://files.example.com/report.pdf?X-Amz-Expires=900&X-Amz-Signature=«hex64»",
    "Reset it here: https://app.example.com/reset?token=«long»",
    "SLACK_WEBHOOK_URL=https://hooks.example.com/services/T<U8>/B<U10>/«<a24>»",
    'dsn := "app:«pw»@tcp(db.example.test:3306)/shop?parseTime=true"',
    # JSON-escaped text
    r'{"name": "login", "arguments": "{\"user\": \"sam\", \"password\": \"«bang»\"}"}',
    r'{"stdout": "DEBUG=0\nAPI_KEY=«key»\nWORKERS=4\n", "exit_code": 0}',
    r'{"command": "curl -H \"X-Auth-Token: «hex»\" https://api.example.com/status"}',
    r'{"content": "smtp:\n  user: mailer\n  password: «leet»\n  port: 587\n"}',
    r'{"private_key": "-----BEGIN PRIVATE KEY-----\n«pem»\n<b64>\n-----END PRIVATE KEY-----\n"}',
    r'{"output": "$ gh auth token\n«github»\n"}',
    # Coloured terminal output
    "\x1b[35m.env\x1b[m\x1b[36m:\x1b[mADMIN_\x1b[01;31m\x1b[KPASSWORD\x1b[m\x1b[K=«pw»",
    '  \x1b[34;1m"access_token"\x1b[0m: \x1b[0;32m"«long»"\x1b[0m,',
    "\x1b[32m+STRIPE_WEBHOOK_SECRET=«whsec»\x1b[m",
    "\x1b[32m✔\x1b[0m Created token: \x1b[1m«npm»\x1b[0m",
    "\x1b[32mINFO\x1b[0m connecting \x1b[36muser\x1b[0m=app \x1b[36mpassword\x1b[0m=«lower»",
    # Chat
    "I can't log in. My email is sam@example.com and my password is «bang»",
    "here's the api key for staging: «key» - let me know if it works",
    "I changed the password to «pw» yesterday and now it says my account is locked.",
    "Use the login admin / «at» on the staging dashboard.",
    "user: priya\npw: «lower»\ncan you check why the export fails?",
    'The wifi password is "«phrase»", all lowercase.',
    "Agent: Your temporary password is «short». Please change it after you sign in.",
    "try again with this token `«hex40»`, the old one expired",
    "the password for the replica db is «leet», same user as before",
    "«sym» is the root password, please don't store it",
    "Hallo, mein Passwort ist «bang» und es funktioniert nicht mehr.",
    "**Username:** ops\n**Password:** «dashed»",
    "Assistant: What is the sudo password?\nUser: «pw»",
    "My authenticator secret is «totp» but the codes are rejected.",
    # Errors that echo a key
    "AuthenticationError: Error code: 401 - Incorrect API key provided: «sk-<a48>».",
    "Error: invalid token '«key»' for project billing",
    "httpx.LocalProtocolError: Illegal header value b'Bearer «long»\\n'",
    "HTTPError: 403 Client Error: Forbidden for url: https://maps.example.com/geocode?key=«google»",
    "CalledProcessError: Command '['dbdump', '--user', 'app', '--password', '«pw»']' returned non-zero exit status 2.",
    "fatal: unable to access 'https://x-access-token:«actions»@git.example.com/team/app.git/': error 403",
    "E   AssertionError: Settings(host='db.example.test', secret_key='«hex»', debug=False)",
    # Bare vendor tokens
    "«fine»",
    "the bot uses «slack» and still gets not_in_channel",
    "Is «sendgrid» the right one? Mail still bounces.",
    'login("«hf»")',
    "$ gcloud auth print-access-token\n«oauth»",
    "$ vault login «vault»",
    "store connected («shopify»), syncing 214 products",
    "BotFather gave me «telegram», what do I do next?",
    "switch to «groq» when we hit the rate limit",
]


def forms(seed):
    """Return (text, secret) pairs, where secret is the part of text that must not survive redaction."""
    rng = random.Random(seed)

    def draw(match):
        letter, count = match.groups()
        if count:
            return "".join(rng.choices(ALPHABETS[letter], k=int(count)))
        word = rng.choice(WORDS)
        return {"w": word, "W": word.title(), "1": word.translate(str.maketrans("aeio", "4310"))}[letter]

    def fill(pattern):
        return re.sub(r"<([abdhluU](?=\d)|[wW1](?=>))(\d*)>", draw, pattern)

    pairs = []
    for form in FORMS:
        before, kind, after = re.split("[«»]", form)
        if kind in ENCODED:
            secret = base64.b64encode(fill(ENCODED[kind]).encode()).decode()
        else:
            secret = fill(KINDS.get(kind, kind))
        pairs.append((fill(before) + secret + fill(after), secret))
    return pairs
